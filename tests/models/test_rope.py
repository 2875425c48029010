"""Scaled rope, against transformers."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8_MAX
from glm_ray.kernels.triton import backend as gpu
from glm_ray.models.layers.attention import dense_mla
from glm_ray.models.layers.rope import rope_frequencies
from tests.models.test_checkpoints import config_with
from tests.models.test_splits import next_logprobs
from tests.support.checkpoints import Checkpoint, random_prompt
from tests.support.engines import assert_greedy, generate, start
from tests.support.families import YARN

ROTARY_FAMILIES = ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa"]
LONG = {"factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = LONG | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("changes", "positions"),
    [
        ({"rope_scaling": LONG | {"type": "yarn"}}, 131072),
        ({"rope_scaling": LONG | {"type": "yarn"}, "max_position_embeddings": 200000}, 200000),
        ({"rope_scaling": LONG | {"type": "yarn"}, "original_max_position_embeddings": 4096}, 16384),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.5, "attention_factor": None}}, 1280),
        ({"rope_scaling": LONG | {"type": "yarn", "beta_fast": 8, "beta_slow": 2, "truncate": False}}, 131072),
        ({"rope_scaling": LONG | {"type": "yarn", "beta_fast": 4, "beta_slow": 4, "truncate": False}}, 131072),
        ({"rope_scaling": LONG | {"type": "yarn", "attention_factor": 0.8, "mscale": 2.0}}, 131072),
        ({"rope_scaling": LONG | {"type": "yarn", "mscale": 2.0}}, 131072),
        ({"rope_parameters": YARN | {"rope_theta": 500.0, "partial_rotary_factor": 0.25}}, 512),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 1024),
        ({"rope_scaling": LLAMA3, "max_position_embeddings": 65536}, 65536),
    ],
)
def test_the_table_is_transformers_and_the_context_grows(tmp_path, changes, positions):
    config = config_with(tmp_path, head_dim=128, **changes)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[config.rope_scaling.rope_type](AutoConfig.from_pretrained(tmp_path))
    ours = rope_frequencies(config, int(128 * config.partial_rotary_factor))
    torch.testing.assert_close(ours, frequencies, rtol=1e-6, atol=0)
    assert (config.rope_amplitude, config.max_position_embeddings) == (pytest.approx(amplitude), positions)


def test_scaling_added_to_a_newer_config_keeps_its_theta(tmp_path):
    config = config_with(tmp_path, "glm_moe_dsa", rope_scaling={"type": "yarn", "factor": 2})
    assert (config.rope_theta, config.rope_scaling.factor) == (8e6, 2)


def test_a_model_without_rope_has_none_to_scale(tmp_path):
    assert config_with(tmp_path, "glm5_next", rope_scaling=YARN | LONG) == config_with(tmp_path, "glm5_next")


@pytest.mark.parametrize("family", ROTARY_FAMILIES)
def test_yarn_equals_transformers_beyond_the_configs_positions(checkpoint, monkeypatch, family):
    """In expanded chunks, absorbed ones and single tokens, and then from the prefix cache."""
    monkeypatch.setattr(dense_mla, "MIN_EXPANDED_QUERY_TOKENS", 32)
    model, prompts = checkpoint(None, family, max_position_embeddings=64, rope_parameters=YARN), [random_prompt(90)]
    engine = start(model.folder)
    for _ in range(2):
        assert_greedy(model, prompts, generate(engine, prompts, 4))


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs the kernels in Triton's interpreter")
@pytest.mark.parametrize("family", ["glm4_moe", "glm_moe_dsa"])
def test_the_kernels_that_rotate_and_scale_apply_yarn(checkpoint, monkeypatch, family):
    model, prompt = checkpoint(None, family, max_position_embeddings=64, rope_parameters=YARN), random_prompt(20)
    for name in ("rope_and_store", "store_mla_cache", "absorb_queries", "store_index_keys", "mla_attention"):
        monkeypatch.setattr(reference, name, getattr(gpu, name))
    expected = model.logprobs(prompt, [0])[0]
    torch.testing.assert_close(next_logprobs(model.folder, 1, prompt), expected, atol=1e-3, rtol=0)


def test_the_indexers_keys_leave_room_in_fp8_for_the_amplitude(checkpoint, tmp_path, monkeypatch):
    """A key with all its weight in one rotated column is the largest there is."""
    model = checkpoint(None, "glm_moe_dsa", max_position_embeddings=64, rope_parameters=YARN)
    config = json.loads((model.folder / "config.json").read_text())
    config["rope_parameters"]["attention_factor"] = 3.0
    tensors = dict(model.tensors)
    tensors["model.layers.0.self_attn.indexer.wk.weight"] = torch.zeros(32, 256).index_fill(0, torch.tensor(0), 1)
    Checkpoint.write(tmp_path / "model", tensors, config)
    peaks, store = [], reference.store_index_keys

    def record(projected, weights, cos_sin, metadata, keys, windows):
        store(projected, weights, cos_sin, metadata, keys, windows)
        peaks.append(keys[metadata.slot_mapping // keys.shape[1], metadata.slot_mapping % keys.shape[1]].abs().max())

    monkeypatch.setattr(reference, "store_index_keys", record)
    next_logprobs(tmp_path / "model", 1, random_prompt(20))
    assert FP8_MAX / 3 < max(peaks) <= FP8_MAX
