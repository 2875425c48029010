"""Between the stages of a replica."""

from glm_ray.ipc.records import Tagged
from glm_ray.ipc.scheduler_output import SchedulerOutput


class Propose(Tagged):
    """From rank 0 to the rest of the last stage: draft for this step, which no stage has begun."""

    step: SchedulerOutput


class Canvas(Tagged):
    """From rank 0 to the first stage, ahead of a step. All of a step's canvases together might not fit a frame."""

    encode_index: int
    pixels: bytes


class ActivationPiece(Tagged):
    """Part of one rank's share of a step's activations, for the same rank of the next stage."""

    data: memoryview  # decoded without a copy
    is_last: bool
