"""4-bit and INT8 checkpoints: what their configs declare, and that they hold what their own libraries read."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from glm_ray.config.model_files import read_config
from glm_ray.config.model_quantization import BLOCK_FP8, Scheme, declared_quantisation
from glm_ray.config.settings import Settings
from glm_ray.distributed.group import Share
from glm_ray.errors import DeploymentError
from glm_ray.models.cost import ModelCost
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Safetensors
from glm_ray.models.loader.weights import WeightLoader
from glm_ray.models.quantization.formats import format_of
from glm_ray.worker.worker import Worker
from tests.models.test_checkpoints import altered, config_with
from tests.models.test_published_totals import NVFP4_52
from tests.models.test_splits import next_logprobs
from tests.support.checkpoints import Checkpoint, quantise_weight, random_prompt
from tests.support.engines import assert_greedy, generate, start
from tests.support.families import FAMILIES, full_unless
from tests.support.packed import PACKED_FORMS, PACKED_WIDTHS

NAME, EXPERT = "model.layers.1.mlp.experts.0.down_proj.weight", "model.layers.2.mlp.experts.3.down_proj."
QUICK = {("modelopt_16", "glm5_next"), ("awq", "glm4_moe")}


def loader_of(tmp_path, form, tensors):
    save_file(tensors, tmp_path / "model.safetensors")
    reader = TensorReader(Safetensors(tmp_path), torch.device("cpu"), torch.float32, id)
    return WeightLoader(reader, config_with(tmp_path, quantization_config=PACKED_FORMS[form].config))


def loaded(folder):
    """One rank's model, of four."""
    worker = Worker(Settings(model="m", dtype="bfloat16"), read_config(folder), "decode", 1, torch.device("cpu"), id)
    worker.load(folder)
    return worker._model


@pytest.mark.parametrize("form", PACKED_FORMS)
def test_any_share_of_a_matrix_is_what_the_formats_library_reads(tmp_path, form):
    tensors, exact = PACKED_FORMS[form].write(torch.randn(200, 384) * torch.rand(200, 1))
    loader = loader_of(tmp_path, form, {NAME.removesuffix("weight") + part: tensors[part] for part in tensors})
    for rows in (Share(0, 200, 200), Share(12, 75, 96), Share(200, 200, 32)):
        for columns in (Share(0, 384, 384), Share(96, 192, 96), Share(344, 384, 64), Share(384, 384, 32)):
            expected, part = torch.zeros(rows.size, columns.size), exact[slice(*rows[:2]), slice(*columns[:2])]
            expected[: part.shape[0], : part.shape[1]] = part
            matrix = loader.matrix(NAME, (200, 384), rows, columns)
            weight_format, weight = matrix.format, matrix.weight
            torch.testing.assert_close(weight_format.dequantise(weight, torch.float32), expected, atol=0, rtol=1e-6)
            assert all(part.is_contiguous() for part in vars(weight).values() if torch.is_tensor(part))


@pytest.mark.parametrize("form", PACKED_FORMS)
def test_dummy_weights_and_the_plan_have_the_tensors_of_a_real_checkpoint(tmp_path, form):
    [scheme], matrix = declared_quantisation(PACKED_FORMS[form].config, Path()).schemes, torch.randn(200, 384)
    stored, planned = format_of(scheme).quantise(NAME, matrix), format_of(scheme).empty(NAME, matrix.shape)
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in stored.items()} == {
        name: (tensor.shape, tensor.dtype) for name, tensor in planned.items()
    }
    error = loader_of(tmp_path, form, stored).dequantised(NAME, matrix.shape) - matrix
    assert error.std() < (0.13 if scheme.bits == 4 else 0.01)


@pytest.mark.parametrize(
    ("form", "family", "ranks"),
    [
        full_unless((form, family) in QUICK and ranks == 4, form, family, ranks)
        for form in PACKED_FORMS
        for family in FAMILIES
        for ranks in ((1, 4, 8) if family == "glm4_moe" else (4,))
    ],
)
def test_every_split_equals_transformers(checkpoint, caplog, form, family, ranks):
    model, prompt = checkpoint(form, family, **PACKED_WIDTHS), random_prompt(37)
    expected = model.logprobs(prompt, [0])[0]
    torch.testing.assert_close(next_logprobs(model.folder, ranks, prompt), expected, atol=1e-3, rtol=0)
    assert not [record for record in caplog.records if record.name.startswith("glm_ray")]


@pytest.mark.parametrize("family", [full_unless(family == "glm4_moe", family) for family in FAMILIES])
def test_packed_experts_speculate_beside_a_bf16_shared_expert(checkpoint, family):
    model = checkpoint("int4_zeros", family, drafts=True, unquantised=("shared_experts",), **PACKED_WIDTHS)
    engine, prompts = start(model.folder, speculative_tokens=2), [random_prompt(9), random_prompt(20)]
    assert_greedy(model, prompts, generate(engine, prompts, 6))
    experts = loaded(model.folder)._layers[1].mlp
    assert experts._gate_up.values.shape == (4, 2 * 96, 256 // 2) and experts._gate_up.values.dtype == torch.uint8


@pytest.mark.parametrize("ranks", [full_unless(False, 1), 4])
def test_fp8_attention_stays_as_stored_beside_nvfp4_experts(tmp_path, ranks):
    """ModelOpt keeps block scales in four axes, and may have one scale for a whole matrix."""
    model = Checkpoint(tmp_path, "modelopt_32", "glm5_next", unquantised=("self_attn",), **PACKED_WIDTHS)
    layers = {name.removesuffix(".weight_scale_2"): {"quant_algo": "NVFP4", "group_size": 32} for name in model.tensors}
    layers = {module: layer for module, layer in layers.items() if module.endswith("_proj")}
    for name in [name for name in model.tensors if re.search(r"self_attn\.([qkvo]|kv_b)_proj\.weight", name)]:
        if "o_proj" in name:
            scale = model.plain[name].abs().max() / 448
            values = (model.plain[name] / scale).to(torch.float8_e4m3fn)
            model.plain[name] = values.float() * scale
        else:
            values, scale, model.plain[name] = quantise_weight(model.plain[name], "block")
            scale = scale[:, None, :, None].contiguous()
        model.tensors.update({name: values, f"{name}_scale": scale})
        layers[name.removesuffix(".weight")] = {"quant_algo": "FP8" if "o_proj" in name else "FP8_PB_WO"}
    model.save({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    prompt = random_prompt(37)
    expected = model.logprobs(prompt, [0])[0]
    torch.testing.assert_close(next_logprobs(model.folder, ranks, prompt), expected, atol=1e-3, rtol=0)
    kda = loaded(model.folder)._layers[0].attention
    assert kda._qkv_proj._weight.values.dtype == kda._o_proj._weight.values.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("form", "part", "tensor", "cause"),
    [
        ("modelopt_16", "weight_scale_2", None, "has no tensor.*NVFP4 in groups of 16"),
        ("modelopt_16", "weight_scale_2", torch.ones(2), "should be a single number"),
        ("awq", "scales", torch.ones(12, 256), r"\[12, 256\].*\[3, 256\].*AWQ in groups of 128"),
        full_unless(False, "gptq", "g_idx", torch.arange(384, dtype=torch.int32) % 3, "desc_act"),
        ("modelopt_16", "pre_quant_scale", torch.ones(384), "transforms the inputs"),
        full_unless(False, "int4", "weight_g_idx", torch.arange(384, dtype=torch.int32) % 3, "reorders"),
        full_unless(False, "int4", "weight_zero_point", torch.ones(256, 3, dtype=torch.int8), "symmetric"),
        full_unless(False, "int4", "weight_zero_point", torch.zeros(32, 3, dtype=torch.int32), "symmetric"),
    ],
)
def test_a_bad_tensor_is_named(checkpoint, tmp_path, form, part, tensor, cause):
    with pytest.raises(DeploymentError, match=cause) as caught:
        start(altered(checkpoint(form, "glm4_moe", **PACKED_WIDTHS), tmp_path, {EXPERT + part: tensor}))
    assert EXPERT + part in str(caught.value)


def compressed(**weights):
    return PACKED_FORMS["int4"].config | {"config_groups": {"all": {"weights": {"type": "int"} | weights}}}


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'.*NVFP4"),
        (PACKED_FORMS["gptq"].config | {"desc_act": True}, "desc_act"),
        (PACKED_FORMS["gptq"].config | {"bits": 3}, "3 bits"),
        (PACKED_FORMS["gptq"].config | {"dynamic": {"+:(": {}}}, "malformed"),
        (PACKED_FORMS["awq"].config | {"version": "gemv"}, "gemv"),
        (PACKED_FORMS["awq"].config | {"group_size": 48}, "group_size of 48"),
        (PACKED_FORMS["modelopt_16"].config | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (PACKED_FORMS["modelopt_16"].config | {"rotate": True}, "rotate"),
        (PACKED_FORMS["int4"].config | {"format": "int-quantized"}, "stored as int-quantized"),
        (PACKED_FORMS["int4"].config | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (PACKED_FORMS["int4"].config | {"config_groups": ["all"]}, "malformed"),
        (compressed(num_bits=4, strategy="group", group_size=32, actorder="group"), "actorder: group"),
        (compressed(num_bits=2, strategy="group", group_size=32), "2-bit"),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, section, cause):
    with pytest.raises(DeploymentError, match=cause):
        config_with(tmp_path, quantization_config=section)


def schemes_of(config, *modules):
    return [config.scheme_of(f"model.layers.{module}.weight") for module in modules]


def test_modelopts_own_file_declares_the_format_if_the_config_does_not(tmp_path):
    section = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["model.layers.*.self_attn*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    modules = ("0.mlp.up_proj", "1.self_attn.o_proj", "1.mlp.gate", "3.mlp.experts.1.up_proj")
    assert schemes_of(config_with(tmp_path), *modules) == [Scheme("modelopt_nvfp4", 4, 16), None, None, None]
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "INT4_AWQ"}}))
    with pytest.raises(DeploymentError, match=r"hf_quant_config\.json asks for.*INT4_AWQ"):
        config_with(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"kv_cache_quant_algo": "FP8"}}))
    assert not config_with(tmp_path).quantisation.schemes


@pytest.mark.parametrize(("target", "in_draft"), [(r"re:(?i).*\.EXPERTS\.", False), (r"re:.*layers\.[1-3]\.", True)])
def test_a_pattern_counts_for_the_draft_layer_only_if_it_selects_by_layer(tmp_path, target, in_draft):
    group = {"targets": [target], "weights": {"type": "int", "num_bits": 4, "group_size": 32}}
    config = config_with(tmp_path, quantization_config=compressed() | {"config_groups": {"experts": group}})
    int4 = Scheme("packed_int", 4, 32)
    modules = ("0.mlp.up_proj", "2.mlp.experts.5.up_proj", "3.mlp.experts.5.up_proj")
    assert schemes_of(config, *modules) == [None, int4, int4 if in_draft else None]


def test_a_step_of_one_token_costs_the_bf16_weights_and_a_few_packed_experts(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(NVFP4_52))
    cost = ModelCost(read_config(tmp_path))
    experts_bytes = 75 * 256 * 3 * 2048 * 6144 // 2
    assert cost.weight_bytes * cost.share_read(1) == pytest.approx(
        cost.weight_bytes - experts_bytes * 31 / 32, rel=0.05
    )


def test_a_mixed_config_names_only_the_first_expert(tmp_path):
    experts = {"quant_algo": "W4A16_NVFP4", "group_size": 32}
    layers = {f"model.language_model.layers.{layer}.mlp.experts.0.up_proj": experts for layer in (1, 4)}
    layers["model.layers.0.self_attn.q_proj"] = {"quant_algo": "FP8_PB_WO"}
    section = {"quant_method": "modelopt_mixed", "quantized_layers": layers}
    config = config_with(tmp_path, "glm5_next", quantization_config=section)
    modules = ("1.mlp.experts.7.up_proj", "4.mlp.experts.7.up_proj", "0.self_attn.q_proj", "2.self_attn.q_proj")
    assert schemes_of(config, *modules) == [*[Scheme("modelopt_nvfp4", 4, 32)] * 2, BLOCK_FP8, None]
