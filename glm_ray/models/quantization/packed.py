"""What the 4-bit and INT8 formats share. Each loads as a packed `Weight`, and its inputs stay 16-bit.

A format says only which tensors it has, and how to read codes, scales and zero points from them. This file cuts those
between the ranks, and concatenates them.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.config.model_quantization import Scheme
from glm_ray.distributed.group import Share
from glm_ray.errors import DeploymentError
from glm_ray.integers import cdiv
from glm_ray.kernels.interface import Code, Weight
from glm_ray.kernels.reference.packed import dequantise_packed, pack, unpack
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.stored import SAFETENSORS_DTYPES, Shape, StoredTensor
from glm_ray.models.quantization.interface import StoredBatch, StoredMatrix, WeightFormat

_LARGEST_CUT_GROUP = 128
_TRANSFORMS = ("pre_quant_scale", "svdquant_lora_a")  # tensors without which the weights mean something else
_GROUP_INDICES = ("g_idx", "weight_g_idx")  # tensors that give each input's group


class Part(NamedTuple):
    """One of the tensors in which a matrix is stored."""

    shape: Shape
    dtypes: tuple[torch.dtype, ...]  # the usual one first


class Region(NamedTuple):
    """What one rank reads of a matrix. `groups` are those that its columns touch."""

    rows: Share
    columns: Share
    groups: Share


class Stored(NamedTuple):
    """A region of each of a batch's matrices as it is stored, with its rows and columns padded by zeros."""

    values: Tensor  # packed, as in a `Weight`
    scale: Tensor  # [matrices, rows, groups]
    zeros: Tensor | None = None
    outer_scale: Tensor | None = None  # [matrices, 1]


class PackedFormat(WeightFormat):
    _code: Code

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        groups = f"in groups of {scheme.group_size}" if scheme.group_size else "with a scale for each row"
        self.description = f"{self._name} {groups}"

    @property
    @abstractmethod
    def _name(self) -> str: ...

    @abstractmethod
    def _parts(self, shape: Shape) -> dict[str, Part]:
        """By what follows the module's name."""

    @abstractmethod
    def _read(self, tensors: dict[str, list[StoredTensor]], region: Region, reader: TensorReader) -> Stored:
        """`tensors` are by the names of `_parts`."""

    @abstractmethod
    def _store(self, groups: Tensor) -> dict[str, Tensor]:
        """From a float32 matrix [out, groups, group size] to the tensors of `_parts`, rounded to nearest."""

    def mismatch(self, matrix: StoredMatrix) -> str | None:
        module = matrix.name.removesuffix("weight")
        for suffix, part in self._parts(matrix.shape).items():
            dtypes = [SAFETENSORS_DTYPES[dtype] for dtype in part.dtypes]
            if problem := matrix.tensors.mismatch(module + suffix, part.shape, dtypes):
                return problem
        return None

    def find_tensors(self, matrix: StoredMatrix) -> dict[str, StoredTensor]:
        self._refuse_transforms(matrix)
        module = matrix.name.removesuffix("weight")
        return {suffix: matrix.tensors[module + suffix] for suffix in self._parts(matrix.shape)}

    def load(self, batch: StoredBatch, rows: Share, columns: Share, reader: TensorReader) -> Weight:
        group_size = self._scheme.group_size or batch.shape[1]
        if (columns.start | columns.stop | columns.size) % 8:
            raise DeploymentError(
                f"The ranks would cut {batch.name} at column {columns.stop}, and {self._name} needs a multiple of 8. "
                "Lower tensor_parallel_size."
            )
        first_group, stop_group = columns.start // group_size, cdiv(columns.stop, group_size)
        if columns.start == columns.stop:  # all padding
            first_group = stop_group
        region = Region(rows, columns, Share(first_group, stop_group, stop_group - first_group + 1))
        values, scale, zeros, outer_scale = self._read(batch.tensors, region, reader)
        chosen = _groups_under(region, group_size, reader.device)
        scale, zeros = scale.mT.index_select(1, chosen), None if zeros is None else zeros.mT.index_select(1, chosen)
        return Weight(values.contiguous(), scale, code=self._code, zeros=zeros, outer_scale=outer_scale)

    def concatenate(self, weights: Sequence[Weight]) -> Weight:
        """Each keeps its own outer scale: those of a gate and its up projection may be ten times apart."""

        def joined_by_group(tensors: Sequence[Tensor | None]) -> Tensor | None:
            present = [tensor for tensor in tensors if tensor is not None]
            return torch.cat(present, -1) if present else None

        run_rows = math.gcd(*(weight.outer_rows for weight in weights))
        outer_scales = [
            weight.outer_scale.repeat_interleave(weight.outer_rows // run_rows, -1)
            for weight in weights
            if weight.outer_scale is not None
        ]
        return Weight(
            torch.cat([weight.values for weight in weights], -2),
            joined_by_group([weight.scale for weight in weights]),
            code=self._code,
            zeros=joined_by_group([weight.zeros for weight in weights]),
            outer_scale=torch.cat(outer_scales, -1) if outer_scales else None,
        )

    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return dequantise_packed(weight).to(dtype)

    def quantise(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        group_size = self._scheme.group_size or matrix.shape[1]
        if matrix.shape[1] % group_size:
            raise DeploymentError(f"{name} has {matrix.shape[1]} columns, which are not whole groups of {group_size}.")
        stored = self._store(matrix.unflatten(1, (-1, group_size)))
        return {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()}

    def empty(self, name: str, shape: Shape) -> dict[str, Tensor]:
        return {
            name.removesuffix("weight") + suffix: torch.empty(part.shape, dtype=part.dtypes[0], device="meta")
            for suffix, part in self._parts(shape).items()
        }

    def _refuse_transforms(self, matrix: StoredMatrix) -> None:
        """config.json doesn't always declare them."""
        module, group_size = matrix.name.removesuffix("weight"), self._scheme.group_size or matrix.shape[1]
        for suffix in _TRANSFORMS:
            if stored := matrix.tensors.find(module + suffix):
                raise DeploymentError(f"Tensor {stored.name} transforms the inputs, which glm-ray can't load.")
        for suffix in _GROUP_INDICES:
            stored = matrix.tensors.find(module + suffix)
            if stored and not torch.equal(stored.read().long(), torch.arange(matrix.shape[1]) // group_size):
                raise DeploymentError(
                    f"Tensor {stored.name} reorders the inputs, as desc_act does, which glm-ray can't load."
                )

    def _num_groups(self, shape: Shape) -> int:
        return cdiv(shape[1], self._scheme.group_size or shape[1])


def read_codes(
    tensors: Sequence[StoredTensor],
    axis: int,
    packed: Share,
    other: Share,
    bits: int,
    reader: TensorReader,
    order: list[int] | None = None,
) -> Tensor:
    """uint8 [tensors, other, packed], from int32 words that hold several codes each along `axis`.

    The first is in the lowest bits. If they are in another order, `order` says where in a word each is.
    """
    per_word = 32 // bits
    first_word, stop_word = packed.start // per_word, cdiv(packed.stop, per_word)
    words = Share(first_word, stop_word, stop_word - first_word + 1)
    stored = reader.read_share(tensors, [other, words]) if axis else reader.read_share(tensors, [words, other]).mT
    codes = unpack(as_bytes(stored), bits)
    if order:
        codes = codes.unflatten(-1, (-1, per_word))[..., order].flatten(-2)
    filled = packed.stop - packed.start
    return functional.pad(codes[..., packed.start % per_word :][..., :filled], (0, packed.size - filled))


def as_bytes(words: Tensor) -> Tensor:
    """`contiguous` would leave the stride of an axis of one as it is, which `view` refuses."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def to_words(codes: Tensor, bits: int) -> Tensor:
    """The way back from `read_codes`, along the last axis."""
    padded = functional.pad(codes, (0, -codes.shape[-1] % (32 // bits)))
    return pack(padded, bits).contiguous().view(torch.int32)


def in_units(columns: Share, per_unit: int) -> Share:
    """The same share, counted in bytes or words."""
    return Share(*(index // per_unit for index in columns))


def _groups_under(region: Region, group_size: int, device: torch.device) -> Tensor:
    """Which of the region's groups each part of its columns is in. Padding is in the last, whose scales are zeros.

    Where a rank's share cuts through groups, they are repeated onto a finer grid, which is exact.
    """
    columns, num_groups = region.columns, region.groups.stop - region.groups.start
    filled = columns.stop - columns.start
    step = math.gcd(_LARGEST_CUT_GROUP, group_size, columns.size, *((columns.start, filled) if filled else ()))
    if num_groups == 1 and filled == columns.size:
        step = columns.size
    offsets = torch.arange(0, columns.size, step, device=device)
    return torch.where(offsets < filled, (columns.start + offsets) // group_size - region.groups.start, num_groups)
