"""The class for each `model_type`."""

from collections.abc import Callable
from typing import Any

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Settings
from glm_ray.distributed.group import Group
from glm_ray.kernels.interface import FP8, KernelBackend
from glm_ray.models.glm4_moe import Glm4Moe
from glm_ray.models.glm4_moe_lite import Glm4MoeLite
from glm_ray.models.glm5_next import Glm5Next
from glm_ray.models.glm_moe_dsa import GlmMoeDsa
from glm_ray.models.interface import BuildContext, Model
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.weights import WeightLoader
from glm_ray.models.quantization.formats import FORMATS

FAMILIES: dict[str, Callable[[BuildContext[Any]], Model]] = {
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "glm_moe_dsa": GlmMoeDsa,
    "glm5_next": Glm5Next,
    "glm5_next_text": Glm5Next,
}


def build_model(
    config: ModelConfig, reader: TensorReader, group: Group, ops: KernelBackend, settings: Settings
) -> Model:
    config.check_drafts(settings.speculative_tokens)
    context = BuildContext(
        config,
        WeightLoader(reader, FORMATS[config.quantisation]),
        group,
        ops,
        reader.device,
        reader.dtype,
        kv_dtype=FP8 if settings.kv_cache_dtype == "fp8" else reader.dtype,
        loads_draft_layer=settings.speculative_tokens > 0,
    )
    return FAMILIES[config.model_type](context)
