"""How fast each pair of a head's rotated columns turns, as transformers works it out."""

import math

import torch
from torch import Tensor

from glm_ray.config.model_config import Llama3Scaling, ModelConfig, YarnScaling


def rope_frequencies(config: ModelConfig, width: int) -> Tensor:
    """[width / 2] float32, in radians per position. Scaling slows each by all, some or none of its factor."""
    periods = config.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if (scaling := config.rope_scaling) is None:
        return 1.0 / periods
    if isinstance(scaling, YarnScaling):
        slowed = _yarn_ramp(scaling, config.rope_theta, width)
    elif isinstance(scaling, Llama3Scaling):
        turns = scaling.original_max_position_embeddings / (2 * math.pi * periods)
        slowed = ((scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    else:
        slowed = torch.ones_like(periods)
    return torch.lerp(1.0 / periods, 1.0 / (scaling.factor * periods), slowed)


def _yarn_ramp(scaling: YarnScaling, theta: float, width: int) -> Tensor:
    """0 for pairs that turn more than `beta_fast` times in the original context, 1 for fewer than `beta_slow`."""

    def pair_with(turns: float) -> float:
        return (
            width * math.log(scaling.original_max_position_embeddings / (turns * 2 * math.pi)) / (2 * math.log(theta))
        )

    first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return ((torch.arange(width // 2, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)
