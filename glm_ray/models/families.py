"""The class for each `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.stages import Stage
from glm_ray.config.vision import VisionConfig
from glm_ray.models.glm4_moe import Glm4Moe
from glm_ray.models.glm4_moe_lite import Glm4MoeLite
from glm_ray.models.glm5_next import Glm5Next
from glm_ray.models.glm_moe_dsa import GlmMoeDsa
from glm_ray.models.interface import BuildContext, Model, RankContext
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.weights import WeightLoader
from glm_ray.models.vision.tower import VisionTower

FAMILIES: dict[str, Callable[[BuildContext[Any]], Model]] = {
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "glm_moe_dsa": GlmMoeDsa,
    "glm5_next": Glm5Next,
    "glm5_next_text": Glm5Next,
}


def build_model(
    context: RankContext[ModelConfig],
    reader: TensorReader,
    loads_draft_layer: bool = False,
    vision: VisionConfig | None = None,
    stage: Stage | None = None,
) -> Model:
    """With `vision`, it has room for images' embeddings. Without `stage`, it is the whole model."""
    building = _building(context, reader)
    stage = stage or building.stage
    building = replace(
        building,
        stage=stage,
        loads_draft_layer=loads_draft_layer and stage.is_last,
        num_image_rows=vision.num_embedding_rows if vision else 0,
    )
    return FAMILIES[context.config.model_type](building)


def build_tower(context: RankContext[ModelConfig], reader: TensorReader, vision: VisionConfig) -> VisionTower:
    return VisionTower(_building(context, reader), vision)


def _building(context: RankContext[ModelConfig], reader: TensorReader) -> BuildContext[ModelConfig]:
    loader = WeightLoader(reader, context.config, context.quantises_activations)
    return BuildContext(**vars(context), loader=loader, stage=Stage(range(context.config.num_hidden_layers)))
