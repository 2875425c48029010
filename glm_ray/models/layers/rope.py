"""Rotary position embeddings: the cosines and sines that the kernels rotate by, as transformers computes them."""

import math

import torch
from torch import Tensor

from glm_ray.config.model_config import GqaConfig, MlaConfig, ModelConfig
from glm_ray.config.model_rope import Llama3Scaling, YarnScaling


def cos_sin_table(config: GqaConfig) -> Tensor:
    """[positions, rotary width] float32, for GQA: all the cosines of a position, and then all its sines."""
    frequencies = rope_frequencies(config, int(config.head_dim * config.partial_rotary_factor))
    angles = torch.arange(config.max_position_embeddings, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(config.rope_amplitude)


class MlaRope:
    """MLA rotates adjacent pairs. Its models have up to a million positions, so it keeps no table."""

    def __init__(self, config: MlaConfig, device: torch.device) -> None:
        self._frequencies = rope_frequencies(config, config.qk_rope_head_dim).to(device)
        self._amplitudes = torch.full_like(self._frequencies, config.rope_amplitude)

    def cos_sin(self, positions: Tensor) -> Tensor | None:
        """[tokens, rope width] float32: each pair's cosine and sine side by side. None if the model has no rope."""
        if not len(self._frequencies):
            return None
        angles = positions[:, None] * self._frequencies
        return torch.view_as_real(torch.polar(self._amplitudes, angles)).flatten(1)


def rope_frequencies(config: ModelConfig, width: int) -> Tensor:
    """[width / 2] float32, in radians per position. Scaling slows each pair by all, some or none of its factor."""
    positions_per_radian = config.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if (scaling := config.rope_scaling) is None:
        return 1.0 / positions_per_radian
    if isinstance(scaling, YarnScaling):
        slowed = _yarn_ramp(scaling, config.rope_theta, width)
    elif isinstance(scaling, Llama3Scaling):
        rotations = scaling.original_max_position_embeddings / (2 * math.pi * positions_per_radian)
        ramp_length = scaling.high_freq_factor - scaling.low_freq_factor
        slowed = ((scaling.high_freq_factor - rotations) / ramp_length).clamp(0, 1)
    else:
        slowed = torch.ones_like(positions_per_radian)
    return torch.lerp(1.0 / positions_per_radian, 1.0 / (scaling.factor * positions_per_radian), slowed)


def _yarn_ramp(scaling: YarnScaling, theta: float, width: int) -> Tensor:
    """0 for pairs that rotate more than `beta_fast` times in the original context, and 1 for fewer than `beta_slow`."""

    def pair_with(rotations: float) -> float:
        positions_per_radian = scaling.original_max_position_embeddings / (rotations * 2 * math.pi)
        return width * math.log(positions_per_radian) / (2 * math.log(theta))

    first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    ramp_length = last - first or 0.001  # as transformers avoids dividing by zero
    return ((torch.arange(width // 2, dtype=torch.float32) - first) / ramp_length).clamp(0, 1)
