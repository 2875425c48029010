"""The class for each `model_type`."""

from collections.abc import Callable
from typing import Any

from glm_ray.config.model_config import ModelConfig
from glm_ray.models.glm4_moe import Glm4Moe
from glm_ray.models.glm4_moe_lite import Glm4MoeLite
from glm_ray.models.glm5_next import Glm5Next
from glm_ray.models.glm_moe_dsa import GlmMoeDsa
from glm_ray.models.interface import BuildContext, Model, RankContext
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.weights import WeightLoader

FAMILIES: dict[str, Callable[[BuildContext[Any]], Model]] = {
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "glm_moe_dsa": GlmMoeDsa,
    "glm5_next": Glm5Next,
    "glm5_next_text": Glm5Next,
}


def build_model(context: RankContext[ModelConfig], reader: TensorReader, loads_draft_layer: bool = False) -> Model:
    config = context.config
    loader = WeightLoader(reader, config, context.quantises_activations)
    return FAMILIES[config.model_type](
        BuildContext(**vars(context), loader=loader, loads_draft_layer=loads_draft_layer)
    )
