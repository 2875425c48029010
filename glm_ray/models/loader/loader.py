"""Turns a rank's share of on-disk tensors into the operands that kernels take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.config.model_config import SCALE_BLOCK
from glm_ray.distributed.group import Share
from glm_ray.errors import DeploymentError
from glm_ray.kernels.interface import Weight
from glm_ray.kernels.reference.quantise import dequantise
from glm_ray.models.loader.sources import Shape, Source


def _whole(size: int) -> Share:
    return Share(0, size, size)


class Checksum:
    """Of tensors' bytes and their order. It is summed on their device, near its memory's speed and without a wait."""

    _MULTIPLIER = 0x2545F4914F6CDD1D  # odd, as the words' factors are, so that no bit is lost when products wrap around
    _WORDS_AT_ONCE = 2**20

    def __init__(self, device: torch.device) -> None:
        self.value = torch.zeros(1, dtype=torch.int64, device=device)
        self._factors = torch.arange(1, 2 * self._WORDS_AT_ONCE, 2, device=device)

    def add(self, tensor: Tensor) -> None:
        data = tensor.to(self.value.device).reshape(-1).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = functional.pad(data, (0, 8 - len(data) % 8))
        for words in data.view(torch.int64).split(self._WORDS_AT_ONCE):
            self.value.mul_(self._MULTIPLIER).add_((words * self._factors[: len(words)]).sum())


@dataclass
class Loader:
    source: Source
    device: torch.device
    dtype: torch.dtype
    on_tensor: Callable[[str], None]
    checksum: Checksum | None = None

    def vector(self, name: str, size: int, share: Share | None = None) -> Tensor:
        return self.float32(name, (size,), share).to(self.dtype)

    def float32(self, name: str, shape: Shape, rows: Share | None = None) -> Tensor:
        """A small tensor that is never quantised."""
        values, scale = self._read(name, shape, [rows or _whole(shape[0]), *map(_whole, shape[1:])])
        if scale is not None:
            raise DeploymentError(f"Tensor {name} is FP8; it should be BF16, F16 or F32.")
        return values.float()

    def matrix(self, name: str, shape: Shape, rows: Share | None = None, columns: Share | None = None) -> Weight:
        """FP8 stays FP8. Whether a tensor is FP8, and in which format, is read off the tensor itself."""
        shares = [rows or _whole(shape[0]), columns or _whole(shape[1])]
        values, scale = self._read(name, shape, shares)
        if scale is None:
            return Weight(values.to(self.dtype))
        scale = scale.to(self.device)
        if scale.shape == (shape[0], 1):
            return self._fp8(values, _slice_scales(scale, 0, shares[0], block=1))
        for axis, share in enumerate(shares):
            scale = _slice_scales(scale, axis, share, SCALE_BLOCK)
        return self._fp8(values, scale)

    def plain_matrix(self, name: str, shape: Shape, rows: Share | None = None, columns: Share | None = None) -> Tensor:
        return self._plain(self.matrix(name, shape, rows, columns))

    def concatenate(self, parts: Sequence[Weight]) -> Weight:
        """The parts' rows, one after the other."""
        return self._join(parts, torch.cat)

    def stack(self, count: int, load_expert: Callable[[int], Sequence[Weight]]) -> list[Weight]:
        """Each of an expert's weights, for all experts."""
        return [self._join(weights, torch.stack) for weights in zip(*map(load_expert, range(count)), strict=True)]

    def _join(self, parts: Sequence[Weight], join: Callable[[list[Tensor]], Tensor]) -> Weight:
        scales = [part.scale for part in parts if part.scale is not None]
        if len(scales) < len(parts) or len({scale.shape[1] for scale in scales}) > 1:
            return Weight(join([self._plain(part) for part in parts]))  # one product can't mix formats
        block_rows = math.gcd(*(part.block[0] for part in parts))
        scales = [
            scale if part.block[0] == block_rows else scale.repeat_interleave(part.block[0] // block_rows, 0)
            for part, scale in zip(parts, scales, strict=True)
        ]
        return self._fp8(join([part.values for part in parts]), join(scales))

    def _plain(self, weight: Weight) -> Tensor:
        return weight.values if weight.scale is None else dequantise(weight.values, weight.scale).to(self.dtype)

    def _fp8(self, values: Tensor, scale: Tensor) -> Weight:
        group = None if self.dtype == torch.float32 else values.shape[-1] // scale.shape[-1]
        return Weight(values, scale, group)

    def _read(self, name: str, shape: Shape, shares: list[Share]) -> tuple[Tensor, Tensor | None]:
        self.on_tensor(name)
        # A share that is all padding still reads one index, to learn the tensor's format.
        region = tuple(slice(min(share.start, share.stop - 1), share.stop) for share in shares)
        values, scale = self.source.read(name, shape, region)
        filled = tuple(slice(share.stop - share.start) for share in shares)
        padded = torch.zeros([share.size for share in shares], dtype=values.dtype, device=self.device)
        padded[filled] = values[filled]
        if self.checksum:
            self.checksum.add(padded)
            if scale is not None:
                self.checksum.add(scale)
        return padded, scale


def _slice_scales(scale: Tensor, axis: int, share: Share, block: int) -> Tensor:
    """The scales under `share`. Where it cuts through blocks, they are repeated onto a finer grid."""
    step = math.gcd(block, share.size, share.start if share.start < share.stop else 0)
    blocks = torch.arange(share.start, share.start + share.size, step, device=scale.device) // block
    return scale.index_select(axis, blocks.clamp(max=scale.shape[axis] - 1))
