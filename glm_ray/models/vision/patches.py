"""Cuts a canvas into patches. They come token by token, and both tokens and a token's patches go row by row."""

import torch
from torch import Tensor

from glm_ray.config.vision import TOWER_ROOT, VisionConfig
from glm_ray.models.interface import BuildContext
from glm_ray.models.vision.layers import Projection

_CHANNELS = 3


class PatchEmbedding:
    """The checkpoint's convolution never overlaps itself, and so is a GEMM. Every rank does all of it."""

    def __init__(self, context: BuildContext, config: VisionConfig) -> None:
        self._config, self._dtype = config, context.dtype
        prefix, side = f"{TOWER_ROOT}.patch_embed.proj", config.patch_size
        shape = (config.hidden_size, _CHANNELS, config.temporal_patch_size, side, side)
        weight = context.loader.float32(f"{prefix}.weight", shape).flatten(1).to(context.dtype)
        self._projection = Projection(weight, context.loader.vector(f"{prefix}.bias", config.hidden_size))
        self._mean, self._deviation = 255 * torch.tensor([config.image_mean, config.image_std]).to(context.device)

    def __call__(self, canvas: Tensor) -> Tensor:
        merge, side, frames = self._config.spatial_merge_size, self._config.patch_size, self._config.temporal_patch_size
        pixels = (canvas - self._mean).div_(self._deviation).to(self._dtype)
        pixels = pixels.unflatten(1, (-1, merge, side)).unflatten(0, (-1, merge, side))
        patches = pixels.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, _CHANNELS, 1, side, side)
        return self._projection(patches.expand(-1, -1, frames, -1, -1).flatten(1))  # a still fills every frame


class PatchRope:
    """Half of a head's angles go by the patch's row, and half by its column."""

    def __init__(self, config: VisionConfig, device: torch.device) -> None:
        self._merge, num_speeds = config.spatial_merge_size, config.head_width // 4
        self._speeds = (1 / config.rope_theta ** (torch.arange(num_speeds) / num_speeds)).to(device)

    def cos_sin(self, rows: int, columns: int) -> Tensor:
        """float32 [patches, head width], cosines first, for a canvas of so many tokens."""
        merge, device = self._merge, self._speeds.device
        row = torch.arange(rows * merge, device=device).view(rows, 1, merge, 1)
        column = torch.arange(columns * merge, device=device).view(1, columns, 1, merge)
        positions = torch.stack(torch.broadcast_tensors(row, column), -1).view(-1, 2, 1)
        angles = (positions * self._speeds).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], 1)
