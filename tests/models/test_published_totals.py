"""What the loader asks of each real checkpoint, against the totals that were published for them.

The totals include what is not served: the vision tower, which transformers counts, and in some checkpoints the draft
layer's copies of the embedding and the head.
"""

import json
import math

import pytest
import torch

from benchmarks.loading import weight_shapes
from benchmarks.slices import SLICES
from glm_ray.config.model_files import read_config
from glm_ray.config.model_quantization import Quantisation
from glm_ray.config.settings import Settings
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
