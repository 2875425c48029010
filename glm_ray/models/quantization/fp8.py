"""FP8 (e4m3) weights with float32 scales, per output channel or per block. A real weight is its value times its scale.

Inputs are quantised to FP8 as they come, with a scale for the columns that share one in the weight: a whole token's
for per-channel weights, and 128 or fewer for block ones. The loader turns that off in float32, and on a GPU that
has no FP8.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.config.model_quantization import SCALE_BLOCK
from glm_ray.distributed.group import Share
from glm_ray.integers import cdiv
from glm_ray.kernels.interface import FP8, FP8_MAX, SMALLEST_PEAK, Weight
from glm_ray.kernels.reference.quantise import dequantise
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.stored import Shape, StoredTensor
from glm_ray.models.quantization.interface import StoredBatch, StoredMatrix, WeightFormat


class _Fp8(WeightFormat):
    _scale_suffix: str  # as the official releases name the scales; either name is read

    @abstractmethod
    def _block(self, shape: Shape) -> tuple[int, int]:
        """The rows and columns that one stored scale covers."""

    @abstractmethod
    def _scale_mismatch(self, scale: StoredTensor, shape: Shape) -> str | None: ...

    @abstractmethod
    def _slice_scales(self, scale: Tensor, rows: Share, columns: Share) -> Tensor:
        """From the whole matrices' scales, grids that tile this rank's padded share exactly."""

    def mismatch(self, matrix: StoredMatrix) -> str | None:
        if problem := matrix.tensors.mismatch(matrix.name, matrix.shape, ("F8_E4M3",)):
            return problem
        if (scale := _find_scale(matrix)) is None:
            name = matrix.tensors[matrix.name].name
            return f"Tensor {name} is FP8, but {name}_scale and {name}_scale_inv are both missing."
        return self._scale_mismatch(scale, matrix.shape)

    def find_tensors(self, matrix: StoredMatrix) -> dict[str, StoredTensor]:
        scale = _find_scale(matrix)
        assert scale is not None
        return {"values": matrix.tensors[matrix.name], "scale": scale}

    def load(self, batch: StoredBatch, rows: Share, columns: Share, reader: TensorReader) -> Weight:
        values = reader.read_share(batch.tensors["values"], [rows, columns])
        grid, scale = self._grid(batch.shape), reader.read_scales(batch.tensors["scale"])
        is_one_number = batch.tensors["scale"][0].is_one_number
        scale = scale.reshape(-1, 1, 1).expand(-1, *grid) if is_one_number else scale.reshape(-1, *grid)
        scale = self._slice_scales(scale, rows, columns)
        return Weight(values, scale, input_group=columns.size // scale.shape[-1])

    def concatenate(self, weights: Sequence[Weight]) -> Weight:
        """Ranks may have cut the weights' blocks differently, so their scales go onto the finest grid among them."""
        block_rows = math.gcd(*(weight.block[0] for weight in weights))
        scales = []
        for weight in weights:
            assert weight.scale is not None
            repeats = weight.block[0] // block_rows
            scales.append(weight.scale if repeats == 1 else weight.scale.repeat_interleave(repeats, -2))
        values = torch.cat([weight.values for weight in weights], -2)
        return Weight(values, torch.cat(scales, -2), weights[0].input_group)

    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return dequantise(weight.values, weight.scale).to(dtype)

    def quantise(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        """Each scale takes its block's largest weight to FP8's largest value. There is no calibration."""
        rows, columns = matrix.shape
        (block_rows, block_columns), (grid_rows, grid_columns) = self._block(matrix.shape), self._grid(matrix.shape)
        padding = (0, grid_columns * block_columns - columns, 0, grid_rows * block_rows - rows)
        blocks = functional.pad(matrix, padding).view(grid_rows, block_rows, grid_columns, block_columns)
        scale = blocks.abs().amax((1, 3)).clamp(min=SMALLEST_PEAK) / FP8_MAX
        values = (blocks / scale[:, None, :, None]).view(grid_rows * block_rows, -1)[:rows, :columns]
        return {name: values.to(FP8), name + self._scale_suffix: scale}

    def empty(self, name: str, shape: Shape) -> dict[str, Tensor]:
        return {
            name: torch.empty(shape, dtype=FP8, device="meta"),
            name + self._scale_suffix: torch.empty(self._grid(shape), device="meta"),
        }

    def _grid(self, shape: Shape) -> tuple[int, int]:
        block_rows, block_columns = self._block(shape)
        return cdiv(shape[0], block_rows), cdiv(shape[1], block_columns)


class PerChannelFp8(_Fp8):
    """As in the FP8 releases of GLM-4.x. The scales are [out, 1] or [out], or one for the whole matrix."""

    description = "per-channel FP8"
    _scale_suffix = "_scale"

    def _block(self, shape: Shape) -> tuple[int, int]:
        return 1, shape[1]

    def _scale_mismatch(self, scale: StoredTensor, shape: Shape) -> str | None:
        is_flat = scale.shape_mismatch(shape[:1]) is None
        return None if is_flat or scale.is_one_number else scale.shape_mismatch(self._grid(shape))

    def _slice_scales(self, scale: Tensor, rows: Share, columns: Share) -> Tensor:
        return _scales_under(rows, scale, axis=-2, block_size=1)


class BlockFp8(_Fp8):
    """As in the releases of GLM-5.x. The scales are [out / 128, in / 128], rounded up, or in ModelOpt's four axes."""

    description = f"FP8 in {SCALE_BLOCK}x{SCALE_BLOCK} blocks"
    neuron_alignment = 64  # ranks then cut a block in half at most, and a scale still covers 64 columns
    _scale_suffix = "_scale_inv"

    def _block(self, shape: Shape) -> tuple[int, int]:
        return SCALE_BLOCK, SCALE_BLOCK

    def _scale_mismatch(self, scale: StoredTensor, shape: Shape) -> str | None:
        if scale.location.parts > 1 and shape[0] % SCALE_BLOCK:
            return (
                f"Tensor {scale.name} scales joined matrices of {shape[0]} rows, which are not whole blocks of "
                f"{SCALE_BLOCK}, so it is ambiguous. Save the experts one by one, or in bf16."
            )
        rows, columns = self._grid(shape)
        return scale.shape_mismatch((rows, 1, columns, 1)) and scale.shape_mismatch((rows, columns))

    def _slice_scales(self, scale: Tensor, rows: Share, columns: Share) -> Tensor:
        scale = _scales_under(rows, scale, axis=-2, block_size=SCALE_BLOCK)
        return _scales_under(columns, scale, axis=-1, block_size=SCALE_BLOCK)


def _find_scale(matrix: StoredMatrix) -> StoredTensor | None:
    return matrix.tensors.find(f"{matrix.name}_scale") or matrix.tensors.find(f"{matrix.name}_scale_inv")


def _scales_under(share: Share, scale: Tensor, axis: int, block_size: int) -> Tensor:
    """Where the share cuts through blocks, their scales are repeated onto a finer grid. Padding takes the last one."""
    is_all_padding = share.start == share.stop
    step = math.gcd(block_size, share.size, 0 if is_all_padding else share.start)
    blocks = torch.arange(share.start, share.start + share.size, step, device=scale.device) // block_size
    return scale.index_select(axis, blocks.clamp(max=scale.shape[axis] - 1))
