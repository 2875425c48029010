"""Checkpoints whose tensors are stacked, joined and named as transformers holds them."""

import json
import re
import shutil

import pytest
import torch

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.worker.worker import Worker
from tests.models.test_checkpoints import altered
from tests.models.test_splits import next_logprobs
from tests.support.checkpoints import random_prompt
from tests.support.families import FAMILIES, full_unless

EXPERTS = "model.layers.2.mlp.experts"


def fused(model):
    """The changes that stack each layer's experts, and their scales, under transformers' names."""
    changes = {name: None for name in model.tensors if ".experts." in name}
    for name in model.tensors:
        if found := re.fullmatch(r"(.+\.experts)\.0\.down_proj\.weight(\w*)", name):
            prefix, ending = found.groups()
            gate, up, down = (
                torch.stack([model.tensors[f"{prefix}.{expert}.{part}_proj.weight{ending}"] for expert in range(12)])
                for part in ("gate", "up", "down")
            )
            changes[f"{prefix}.gate_up_proj{ending}"] = torch.cat([gate, up], 1)
            changes[f"{prefix}.down_proj{ending}"] = down
    return changes


def loaded_checksum(folder, rank=0, ranks=1, **settings):
    """Of every value and scale that the rank takes."""
    settings = Settings(model="m", tensor_parallel_size=ranks, device="cpu", dtype="bfloat16", **settings)
    worker = Worker(settings, read_config(folder), "decode", rank, torch.device("cpu"), id)
    worker.load(folder)
    return worker._checksum.item()


@pytest.mark.parametrize(
    ("family", "is_original"),
    [full_unless(family == "glm5_next", family, is_original) for family in FAMILIES for is_original in (True, False)],
)
def test_what_save_pretrained_writes_equals_transformers(checkpoint, tmp_path, family, is_original):
    model, prompt = checkpoint(None, family), random_prompt(36)
    model.oracle.save_pretrained(tmp_path, save_original_format=is_original, max_shard_size="10MB")
    assert ("gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()) != is_original
    expected = model.logprobs(prompt, [0])[0]
    for ranks in (1, 8):
        torch.testing.assert_close(next_logprobs(tmp_path, ranks, prompt), expected, atol=1e-3, rtol=0)
    with pytest.raises(DeploymentError, match="speculative_tokens: 0"):  # transformers drops the draft layer
        loaded_checksum(tmp_path, speculative_tokens=1)


@pytest.mark.parametrize(
    ("quantisation", "family", "width"),
    [(None, "glm4_moe_lite", 240), ("channel", "glm4_moe", 240), ("block", "glm5_next", 256)],
)
def test_fused_experts_are_the_same_weights_in_fp8_and_in_the_draft_layer(
    checkpoint, tmp_path, quantisation, family, width
):
    model = checkpoint(quantisation, family, drafts=True, moe_intermediate_size=width)
    folder = altered(model, tmp_path, fused(model))
    for rank, ranks in ((0, 1), (1, 4), (7, 8)):
        expected = loaded_checksum(model.folder, rank, ranks, speculative_tokens=1)
        assert loaded_checksum(folder, rank, ranks, speculative_tokens=1) == expected


@pytest.mark.parametrize(
    ("quantisation", "name", "tensor", "cause"),
    [
        (None, "down_proj", torch.zeros(12, 240, 256), r"down_proj has shape \[12, 240, 256\].*\[256, 240\] for each"),
        (None, "gate_up_proj", torch.zeros(11, 480, 256), r"gate_up_proj has shape \[11, .*fewer experts"),
        (None, "gate_up_proj", torch.zeros(480, 256), r"gate_up_proj has shape \[480, 256\]"),
        ("channel", "down_proj_scale", None, "down_proj_scale_inv are both missing"),
        ("channel", "down_proj_scale", torch.ones(12), r"down_proj_scale has shape \[12\].*\[256, 1\] for each"),
        ("block", "gate_up_proj_scale_inv", torch.ones(12, 4, 2), "240 rows, which are not whole blocks"),
    ],
)
def test_a_bad_fused_tensor_is_named(checkpoint, tmp_path, quantisation, name, tensor, cause):
    model = checkpoint(quantisation)
    with pytest.raises(DeploymentError, match=cause):
        loaded_checksum(altered(model, tmp_path, fused(model) | {f"{EXPERTS}.{name}": tensor}))


def test_a_missing_file_of_fused_experts_is_named(checkpoint, tmp_path):
    path = altered(checkpoint(), tmp_path, fused(checkpoint())) / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"][f"{EXPERTS}.down_proj"] = "lost.safetensors"
    path.write_text(json.dumps(index))
    with pytest.raises(DeploymentError, match=r"lost\.safetensors, is missing"):
        loaded_checksum(path.parent)


def test_the_base_models_index_beside_one_file_is_passed_over(checkpoint, tmp_path):
    checkpoint().oracle.save_pretrained(tmp_path)
    expected = loaded_checksum(tmp_path)
    shutil.copy(checkpoint().folder / "model.safetensors.index.json", tmp_path)
    assert loaded_checksum(tmp_path) == expected
