"""What is read from a checkpoint, and what is said when it is broken."""

import json
import re
import shutil
import weakref

import pytest
import torch
from safetensors.torch import save_file

from glm_ray.config.model_files import read_config
from glm_ray.config.model_quantization import BLOCK_FP8, CHANNEL_FP8
from glm_ray.config.settings import Settings
from glm_ray.distributed.group import Share
from glm_ray.errors import DeploymentError
from glm_ray.kernels import reference
from glm_ray.models.families import build_model
from glm_ray.models.interface import RankContext
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Safetensors
from glm_ray.models.loader.stored import StoredTensor
from glm_ray.models.loader.weights import WeightLoader
from glm_ray.models.quantization.formats import format_of
from glm_ray.worker.worker import Worker
from tests.support.checkpoints import QUANTISATION_CONFIGS, Checkpoint, random_prompt
from tests.support.engines import assert_greedy, generate, start
from tests.support.families import CONFIGS, FAMILIES, on_disk

EXPERT = "model.layers.2.mlp.experts.7.down_proj.weight"

FORMATS = {None: format_of(None), "channel": format_of(CHANNEL_FP8), "block": format_of(BLOCK_FP8)}


def altered(model, tmp_path, changes):
    tensors = {name: tensor for name, tensor in (model.tensors | changes).items() if tensor is not None}
    Checkpoint.write(tmp_path / "altered", tensors, json.loads((model.folder / "config.json").read_text()))
    return tmp_path / "altered"


def config_with(tmp_path, family="glm4_moe", **changes):
    (tmp_path / "config.json").write_text(json.dumps(on_disk(CONFIGS[family] | changes)))
    return read_config(tmp_path)


@pytest.mark.parametrize(
    ("quantisation", "name", "tensor", "cause"),
    [
        (None, EXPERT, None, "has no tensor"),
        (None, "model.layers.1.mlp.gate.e_score_correction_bias", None, "has no tensor"),
        (None, "model.layers.0.self_attn.k_proj.bias", torch.zeros(65), r"\[65\].*\[64\]"),
        (None, EXPERT, torch.zeros(240, 256), r"\[240, 256\].*\[256, 240\]"),
        (None, EXPERT, torch.zeros(256, 240, dtype=torch.int8), "I8"),
        ("channel", f"{EXPERT}_scale", None, "missing"),
        (
            "block",
            f"{EXPERT}_scale_inv",
            torch.ones(4, 4),
            r"\[4, 4\].*\[2, 2\].*are FP8 in 128x128 blocks",
        ),
        ("block", "model.norm.weight", torch.ones(256).to(torch.float8_e4m3fn), "F8_E4M3; it should be BF16"),
    ],
)
def test_a_bad_tensor_is_named(checkpoint, tmp_path, quantisation, name, tensor, cause):
    with pytest.raises(DeploymentError, match=cause) as caught:
        start(altered(checkpoint(quantisation), tmp_path, {name: tensor}))
    assert name in str(caught.value)


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:9999])]
)
def test_a_missing_or_cut_file_is_named(checkpoint, tmp_path, damage):
    folder = shutil.copytree(checkpoint().folder, tmp_path / "copy")
    damage(folder / "model-00002-of-00002.safetensors")
    with pytest.raises(DeploymentError, match="model-00002-of-00002"):
        start(folder)


def test_channel_scales_may_be_flat_and_the_index_absent(checkpoint, tmp_path):
    model, prompts = checkpoint("channel"), [random_prompt(9)]
    flat = {name: tensor.flatten() for name, tensor in model.tensors.items() if name.endswith("_scale")}
    folder = altered(model, tmp_path, flat)
    (folder / "model.safetensors.index.json").unlink()
    assert generate(start(folder), prompts, 3) == generate(start(model.folder), prompts, 3)


@pytest.mark.parametrize(("stored", "declared"), [("block", None), ("block", "channel"), ("channel", "block")])
def test_a_format_that_the_config_does_not_declare_loads_with_one_warning(
    checkpoint, tmp_path, caplog, stored, declared
):
    model, prompts = checkpoint(stored), [random_prompt(9)]
    generate(start(model.folder), prompts, 1)
    assert not caplog.records
    config = model.config | {"quantization_config": QUANTISATION_CONFIGS.get(declared)}
    Checkpoint.write(tmp_path / "model", model.tensors, config)
    assert_greedy(model, prompts, generate(start(tmp_path / "model"), prompts, 2))
    [warning] = caplog.messages
    assert f"is {FORMATS[stored].description}, though by config.json" in warning


@pytest.mark.parametrize("quantisation", FORMATS)
def test_a_format_stores_what_it_plans_and_loads_what_it_stores(tmp_path, quantisation):
    weight_format, matrix = FORMATS[quantisation], torch.randn(200, 300)
    stored, planned = weight_format.quantise("weight", matrix), weight_format.empty("weight", matrix.shape)
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in stored.items()} == {
        name: (tensor.shape, tensor.dtype) for name, tensor in planned.items()
    }
    save_file(stored, tmp_path / "model.safetensors")
    config = config_with(tmp_path, quantization_config=QUANTISATION_CONFIGS.get(quantisation))
    loader = WeightLoader(TensorReader(Safetensors(tmp_path), torch.device("cpu"), torch.float32, id), config)
    assert loader.matrix("weight", (200, 300)).format is weight_format
    loaded = loader.dequantised("weight", (200, 300), rows=Share(96, 200, 128), columns=Share(64, 192, 128))
    torch.testing.assert_close(loaded[:104], matrix[96:, 64:192], rtol=1 / 16, atol=1e-4)
    assert not loaded[104:].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_model_does_not_keep_its_checkpoint_open(checkpoint, family):
    folder = checkpoint(None, family).folder
    reader = TensorReader(Safetensors(folder), torch.device("cpu"), torch.float32, id)
    source = weakref.ref(reader.source)
    alone = Settings(model="m", dtype="float32", tensor_parallel_size=1)
    model = build_model(RankContext.of(alone, read_config(folder), 0, reference, reader.device), reader)
    del reader
    assert model.cache and source() is None


@pytest.mark.parametrize("quantisation", ["channel", "block"])
def test_a_rank_reads_its_slice_and_keeps_it_in_fp8(checkpoint, monkeypatch, quantisation):
    model = checkpoint(quantisation, num_key_value_heads=4, moe_intermediate_size=256, intermediate_size=512)
    shares, view = {}, StoredTensor.view

    def record(tensor, region=None):
        values = view(tensor, region)
        shares[tensor.name] = values.size / model.tensors[tensor.name].numel()
        return values

    monkeypatch.setattr(StoredTensor, "view", record)
    settings = Settings(model="m", device="cpu", dtype="bfloat16")
    worker = Worker(settings, read_config(model.folder), "prefill", 2, torch.device("cpu"), id)
    worker.load(model.folder)
    split = {
        share for name, share in shares.items() if re.search(r"(_proj|embed_tokens|lm_head)\.(weight|bias)$", name)
    }
    assert split == {0.25, 80 / 301}
    experts = worker._model._layers[1].mlp
    assert experts._gate_up.values.dtype == experts._down.values.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llama"}, "'llama'.*glm4_moe"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, "128x128"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling has the type 'dynamic'.*yarn"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters has the type 'longrope'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.yarn.factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 0.5}}, "rope_scaling.yarn.factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4, "low_freq_factor": 4, "high_freq_factor": 4}}, "more"),
        ({"rope_scaling": "yarn"}, "rope_scaling should be a JSON object"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"model_type": ["glm4_moe"]}, "model_type"),
        ({"quantization_config": "fp8"}, "quantization_config should be a JSON object"),
        ({"family": "glm4_moe_lite", "q_lora_rank": None}, "q_lora_rank"),
        ({"family": "glm4_moe_lite", "rope_interleave": False}, "rope_interleave"),
        ({"family": "glm4_moe_lite", "attention_bias": True}, "attention_bias"),
        ({"family": "glm_moe_dsa", "indexer_types": ["shared"] * 4}, "an indexer of its own"),
        ({"family": "glm_moe_dsa", "indexer_types": ["full"]}, "indexer_types has 1 entries"),
        ({"family": "glm5_next", "quantization_config": {"quant_method": "modelopt"}}, "'modelopt'"),
        ({"family": "glm5_next", "index_topk": 18}, "multiple of index_kpool"),
        ({"family": "glm5_next", "layer_types": ["sliding_attention"] * 4}, "layer_types"),
        (
            {"family": "glm5_next", "linear_attn_config": {"gate_lower_bound": None}},
            "linear_attn_config.gate_lower_bound",
        ),
        ({"family": "glm5_next", "mhc": False}, "mhc"),
        ({"family": "glm5_next", "index_kpool_compress": False}, "index_kpool_compress"),
        ({"family": "glm_moe_dsa", "indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ({"num_attention_heads": "x"}, "num_attention_heads"),
        ({"quantization_config": QUANTISATION_CONFIGS["block"] | {"fmt": "e5m2"}}, "e4m3"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(tmp_path, changes, cause):
    with pytest.raises(DeploymentError, match=cause):
        config_with(tmp_path, **changes)


def test_newer_configs_nest_rope_and_the_generation_config_adds_to_them(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7, "top_p": 0.95}')
    rope = {"rope_type": "default", "rope_theta": 8e6, "partial_rotary_factor": 0.25}
    config = config_with(tmp_path, rope_theta=None, rope_parameters=rope)
    assert (config.rope_theta, config.partial_rotary_factor) == (8e6, 0.25)
    assert (config.eos_token_ids, config.sampling_defaults) == ([256, 260, 262, 7], {"top_p": 0.95})


def test_the_size_of_glm_46_fp8(tmp_path):
    attention = {"hidden_size": 5120, "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
    mlps = {"intermediate_size": 12288, "first_k_dense_replace": 3, "moe_intermediate_size": 1536}
    sizes = attention | mlps | {"num_hidden_layers": 92, "n_routed_experts": 160, "vocab_size": 151552}
    config = config_with(tmp_path, **sizes, quantization_config=QUANTISATION_CONFIGS["channel"])
    assert config.weight_bytes(2) / 4 == pytest.approx(90e9, rel=0.02)
