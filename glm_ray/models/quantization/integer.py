"""INT4 and INT8 weights: (an unsigned code - its group's zero point) * its group's scale.

The three layouts differ in which axis they pack into int32 words. compressed-tensors is [out, in] as ours is, and the
other two are transposed.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from glm_ray.config.model_quantization import Scheme
from glm_ray.integers import cdiv
from glm_ray.kernels.interface import SMALLEST_PEAK
from glm_ray.kernels.reference.packed import pack
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.stored import Shape, StoredTensor
from glm_ray.models.quantization.interface import StoredMatrix
from glm_ray.models.quantization.packed import (
    PackedFormat,
    Part,
    Region,
    Stored,
    as_bytes,
    in_units,
    read_codes,
    to_words,
)

_WORDS, _SCALES = (torch.int32,), (torch.bfloat16, torch.float16, torch.float32)
_AWQ_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]  # that a word holds, from its lowest bits up
_AWQ_PLACES = [_AWQ_OUTPUTS.index(output) for output in range(8)]


class _Integer(PackedFormat):
    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme)
        self._code = "int4" if scheme.bits == 4 else "int8"
        self._bits, self._per_word = scheme.bits, 32 // scheme.bits

    def _round(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Codes [out, in], and scales and zero points [out, groups]. No zero point is 0, which GPTQ can't store."""
        middle, highest = 2 ** (self._bits - 1), 2**self._bits - 1
        if self._scheme.has_zero_points:
            low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
            scale = ((high - low) / highest).clamp(min=SMALLEST_PEAK).bfloat16()
            zeros = (-low / scale).round().clamp(1, highest)
        else:
            scale = (groups.abs().amax(2) / (middle - 0.5)).clamp(min=SMALLEST_PEAK).bfloat16()
            zeros = torch.full_like(groups[..., 0], middle)
        codes = ((groups / scale[..., None]).round() + zeros[..., None]).clamp(0, highest)
        return codes.to(torch.uint8).flatten(1), scale, zeros.to(torch.uint8)


class PackedInt(_Integer):
    @property
    def _name(self) -> str:
        return (
            f"compressed-tensors' INT{self._scheme.bits}{' with zero points' if self._scheme.has_zero_points else ''}"
        )

    def mismatch(self, matrix: StoredMatrix) -> str | None:
        zeros = matrix.tensors.find(f"{matrix.name}_zero_point")
        # Some symmetric builds have zero points that are not packed, and are all 0.
        if zeros and not self._scheme.has_zero_points and (zeros.dtype == "I32" or zeros.read().any()):
            return f"Tensor {zeros.name} has zero points, which a symmetric format would ignore."
        return super().mismatch(matrix)

    def _parts(self, shape: Shape) -> dict[str, Part]:
        parts = {
            "weight_packed": Part((shape[0], cdiv(shape[1], self._per_word)), _WORDS),
            "weight_scale": Part((shape[0], self._num_groups(shape)), _SCALES),
        }
        if self._scheme.has_zero_points:
            parts["weight_zero_point"] = Part((cdiv(shape[0], self._per_word), self._num_groups(shape)), _WORDS)
        return parts

    def _read(self, tensors: dict[str, list[StoredTensor]], region: Region, reader: TensorReader) -> Stored:
        rows, columns, groups = region
        words = reader.read_share(tensors["weight_packed"], [rows, in_units(columns, self._per_word)])
        zeros = None
        if self._scheme.has_zero_points:
            zeros = read_codes(tensors["weight_zero_point"], 0, rows, groups, self._bits, reader).mT
        return Stored(words.view(torch.uint8), reader.read_share(tensors["weight_scale"], [rows, groups]), zeros)

    def _store(self, groups: Tensor) -> dict[str, Tensor]:
        codes, scale, zeros = self._round(groups)
        stored = {"weight_packed": to_words(codes, self._bits), "weight_scale": scale}
        if self._scheme.has_zero_points:
            stored["weight_zero_point"] = to_words(zeros.T, self._bits).T.contiguous()
        return stored


class _Transposed(_Integer):
    def _parts(self, shape: Shape) -> dict[str, Part]:
        return {
            "qweight": Part(self._values_shape(shape), _WORDS),
            "scales": Part((self._num_groups(shape), shape[0]), _SCALES),
            "qzeros": Part((self._num_groups(shape), cdiv(shape[0], self._per_word)), _WORDS),
        }

    @abstractmethod
    def _values_shape(self, shape: Shape) -> Shape: ...


class Awq(_Transposed):
    _name = "AWQ"

    def _values_shape(self, shape: Shape) -> Shape:
        return shape[1], cdiv(shape[0], self._per_word)

    def _read(self, tensors: dict[str, list[StoredTensor]], region: Region, reader: TensorReader) -> Stored:
        rows, columns, groups = region
        codes = read_codes(tensors["qweight"], 1, rows, columns, self._bits, reader, _AWQ_PLACES).mT
        zeros = read_codes(tensors["qzeros"], 1, rows, groups, self._bits, reader, _AWQ_PLACES).mT
        return Stored(pack(codes, self._bits), reader.read_share(tensors["scales"], [groups, rows]).mT, zeros)

    def _store(self, groups: Tensor) -> dict[str, Tensor]:
        codes, scale, zeros = self._round(groups)
        qweight, qzeros = (
            to_words(part.T.unflatten(1, (-1, 8))[..., _AWQ_OUTPUTS].flatten(1), self._bits) for part in (codes, zeros)
        )
        return {"qweight": qweight, "scales": scale.T.contiguous(), "qzeros": qzeros}


class Gptq(_Transposed):
    @property
    def _name(self) -> str:
        return f"GPTQ's INT{self._scheme.bits}"

    @property
    def _zero_offset(self) -> int:
        """The first version stores one less."""
        return int(self._scheme.layout == "gptq")

    def _values_shape(self, shape: Shape) -> Shape:
        return cdiv(shape[1], self._per_word), shape[0]

    def _read(self, tensors: dict[str, list[StoredTensor]], region: Region, reader: TensorReader) -> Stored:
        rows, columns, groups = region
        words = reader.read_share(tensors["qweight"], [in_units(columns, self._per_word), rows]).mT
        zeros = read_codes(tensors["qzeros"], 1, rows, groups, self._bits, reader).mT + self._zero_offset
        return Stored(as_bytes(words), reader.read_share(tensors["scales"], [groups, rows]).mT, zeros)

    def _store(self, groups: Tensor) -> dict[str, Tensor]:
        codes, scale, zeros = self._round(groups)
        qweight, qzeros = to_words(codes, self._bits).T.contiguous(), to_words(zeros.T - self._zero_offset, self._bits)
        return {"qweight": qweight, "scales": scale.T.contiguous(), "qzeros": qzeros}
