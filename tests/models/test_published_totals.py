"""What the loader asks of each real checkpoint, against the totals that were published for them.

The totals include what is not served: the vision tower, which transformers counts, and in some checkpoints the draft
layer's copies of the embedding and the head.
"""

import json
import math
import re
from collections import Counter

import pytest
import torch

from benchmarks.loading import weight_shapes
from benchmarks.slices import SLICES
from glm_ray.config.model_files import read_config
from glm_ray.config.model_quantization import Quantisation
from glm_ray.config.settings import Settings
from glm_ray.models.loader.sources import Shapes
from glm_ray.worker.profile_run import Allocations

WHOLE = {"intermediate_size": 12288, "vocab_size": 154880, "num_attention_heads": 64, "moe_intermediate_size": 2048}
GLM_46 = SLICES["glm-4.6-rank"] | {"num_hidden_layers": 92, "vocab_size": 151552, "intermediate_size": 12288}
GLM_46 |= {"num_attention_heads": 96, "num_key_value_heads": 8, "moe_intermediate_size": 1536}
AIR = GLM_46 | {"num_hidden_layers": 46, "hidden_size": 4096, "first_k_dense_replace": 1, "use_qk_norm": False}
AIR |= {"intermediate_size": 10944, "n_routed_experts": 128, "moe_intermediate_size": 1408}
GLM_53 = SLICES["glm-5.2-rank"] | WHOLE | {"num_hidden_layers": 78}
LISTED = {"indexer_types": ["full" if i < 3 or i % 4 == 2 else "shared" for i in range(78)], "index_topk_freq": 1}
FLASH = SLICES["glm-5.3-flash-rank"] | WHOLE | {"model_type": "glm5_next", "num_hidden_layers": 45}
FLASH |= {"linear_attn_config": {"num_heads": 64}}
FLASH["layer_types"] = ["indexed_attention" if i % 4 == 3 else "linear_attention" for i in range(45)]


def packed(values, **section):
    return values | {"quantization_config": section}


_SPARED = ["*.self_attn*", "*.shared_experts*", *(f"model.layers.{layer}.*" for layer in range(3))]
NVFP4_52 = packed(GLM_53, quant_method="modelopt", quant_algo="NVFP4", ignore=_SPARED)
_SPARED_BY_AWQ = ["self_attn", "shared_expert", *(f"model.layers.{layer}." for layer in range(3))]
AWQ_5 = packed(
    GLM_53 | {"index_topk_freq": 1}, quant_method="awq", bits=4, group_size=128, modules_to_not_convert=_SPARED_BY_AWQ
)
_INT4_EXPERTS = {"targets": [r"re:.*\.experts\."], "weights": {"type": "int", "num_bits": 4}}
_INT4_EXPERTS["weights"] |= {"strategy": "group", "group_size": 32}
INT4_47_FLASH = packed(SLICES["glm-4.7-flash"], quant_method="compressed-tensors", config_groups={"0": _INT4_EXPERTS})
_IN_FP8 = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")]
_IN_FP8 += ["self_attn.kv_a_proj_with_mqa", "mlp.shared_experts"]
_MIXED = {f"model.layers.{layer}.{name}": {"quant_algo": "FP8_PB_WO"} for layer in range(45) for name in _IN_FP8}
_MIXED |= {f"model.layers.{layer}.mlp.experts.0": {"quant_algo": "NVFP4", "group_size": 32} for layer in range(3, 46)}
MIXED_FLASH = packed(FLASH, quant_method="modelopt_mixed", quantized_layers=_MIXED)


def expected_tensors(tmp_path, values, draft_has_vocabulary=False):
    (tmp_path / "config.json").write_text(json.dumps(values))
    config = read_config(tmp_path)
    unquantised = config.model_copy(update={"max_position_embeddings": 1, "quantisation": Quantisation()})
    with Allocations():  # which remembers the shapes of results, and so is faster
        shapes = weight_shapes(unquantised, Settings(model="m", dtype="bfloat16", speculative_tokens=1))
    if draft_has_vocabulary:
        shapes |= dict.fromkeys(["embed_tokens", "shared_head.head"], (config.vocab_size, config.hidden_size))
    return config, shapes


@pytest.mark.parametrize(
    ("values", "draft_has_vocabulary", "elements", "tensors"),
    [
        (GLM_46, True, 358_337_791_296, None),
        (GLM_46, False, 356_785_898_816, None),
        (AIR, True, 110_468_824_832, None),
        (SLICES["glm-4.7-flash"], True, 31_221_488_576, 9_703),
        (GLM_53 | {"index_topk_freq": 1}, False, 753_864_139_008, 59_870),
        (GLM_53, False, 753_329_940_480, None),
        (GLM_53 | LISTED, False, 753_329_940_480, None),
    ],
    ids=["4.5 and 4.7", "4.6", "4.5-Air", "4.7-Flash", "5 and 5.1", "5.2 by its rule", "5.2 and 5.3 by their list"],
)
def test_elements(tmp_path, values, draft_has_vocabulary, elements, tensors):
    _, shapes = expected_tensors(tmp_path, values, draft_has_vocabulary)
    assert sum(map(math.prod, shapes.values())) == elements
    assert tensors in (None, len(shapes))


@pytest.mark.parametrize(
    ("values", "published_bytes"),
    [
        pytest.param(NVFP4_52, 465e9, marks=pytest.mark.full),
        pytest.param(AWQ_5, 420e9, marks=pytest.mark.full),
        (MIXED_FLASH, 166 * 2**30 - 1.13e9),  # less its vision tower
    ],
    ids=["5.2 in NVFP4", "5 in AWQ", "5.3-Flash in NVFP4 and FP8"],
)
def test_bytes_of_4_bit_builds(tmp_path, values, published_bytes):
    config, shapes = expected_tensors(tmp_path, values)
    first_experts = Counter((re.sub(r"experts\.\d+", "experts.0", name), shape) for name, shape in shapes.items())
    sizes = [
        count * part.nbytes for key, count in first_experts.items() for part in Shapes(config).empty(*key).values()
    ]
    assert sum(sizes) == pytest.approx(published_bytes, abs=2**29)


def test_elements_of_47_fp8_with_its_scales(tmp_path):
    config, shapes = expected_tensors(tmp_path, GLM_46, draft_has_vocabulary=True)
    scales = sum(shape[0] for name, shape in shapes.items() if config.is_quantised_in_releases(name))
    assert sum(map(math.prod, shapes.values())) + scales == 358_458_391_872


def test_bytes_and_tensors_of_53_flash(tmp_path):
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextVisionConfig, Glm5NextVisionModel

    with torch.device("meta"):
        vision = Glm5NextVisionModel(Glm5NextVisionConfig(out_hidden_size=4096)).state_dict().values()
    sizes = [2 * tensor.numel() for tensor in vision]
    config, shapes = expected_tensors(tmp_path, FLASH)
    for name, shape in shapes.items():
        if config.is_quantised_in_releases(name):
            sizes += [math.prod(shape), 4 * math.prod(math.ceil(size / 128) for size in shape)]
        else:
            is_float32 = name.endswith(("correction_bias", "A_log", "dt_bias", "_base", "_scale"))
            sizes.append(math.prod(shape) * (4 if is_float32 else 2))
    assert (sum(sizes), len(sizes)) == (328_326_771_576, 76_108)
