"""The runner for each kind of stage."""

from typing import Any

from glm_ray.config.parallel import ParallelLayout
from glm_ray.ipc.admission import Limits
from glm_ray.models.interface import Model, RankContext
from glm_ray.worker.image_encoder import ImageEncoder
from glm_ray.worker.model_runner import ModelRunner
from glm_ray.worker.pipeline.stage_runner import StageRunner

Runner = ModelRunner | StageRunner


def new_runner(
    context: RankContext[Any], model: Model, layout: ParallelLayout, limits: Limits, encoder: ImageEncoder | None
) -> Runner:
    if not model.stage.is_last:
        return StageRunner(model, layout, context.group, limits, context.device, encoder)
    vocab_size = context.config.vocab_size
    return ModelRunner(model, context.ops, layout, context.group, vocab_size, limits, context.device, encoder)
