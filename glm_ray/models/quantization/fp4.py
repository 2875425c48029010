"""E2M1 weights. NVFP4 has an e4m3 scale for each group and a float32 one for the matrix, and MXFP4 a power of two.

The scales for inputs that some builds have are for 4-bit activations, and are not read.
"""

import torch
from torch import Tensor

from glm_ray.kernels.interface import FP8, FP8_MAX, SMALLEST_PEAK
from glm_ray.kernels.reference.packed import E2M1_MAGNITUDES, pack, scatter_e2m1
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.stored import Shape, StoredTensor
from glm_ray.models.quantization.packed import PackedFormat, Part, Region, Stored, in_units

_LARGEST = E2M1_MAGNITUDES[-1]
_EXPONENT_BIAS = 127


class _Fp4(PackedFormat):
    _code = "e2m1"
    _values = "weight_packed"
    _scale_dtype = FP8

    def _parts(self, shape: Shape) -> dict[str, Part]:
        return {
            self._values: Part((shape[0], shape[1] // 2), (torch.uint8,)),
            "weight_scale": Part((shape[0], self._num_groups(shape)), (self._scale_dtype,)),
        }

    def _read(self, tensors: dict[str, list[StoredTensor]], region: Region, reader: TensorReader) -> Stored:
        values = reader.read_share(tensors[self._values], [region.rows, in_units(region.columns, 2)])
        return Stored(scatter_e2m1(values), reader.read_share(tensors["weight_scale"], [region.rows, region.groups]))


class ModelOptNvfp4(_Fp4):
    _name = "ModelOpt's NVFP4"
    _values = "weight"
    _outer = "weight_scale_2"

    def _parts(self, shape: Shape) -> dict[str, Part]:
        return super()._parts(shape) | {self._outer: Part((), (torch.float32,))}

    def _read(self, tensors: dict[str, list[StoredTensor]], region: Region, reader: TensorReader) -> Stored:
        outer_scale = self._convert_outer(reader.read_scales(tensors[self._outer]).reshape(-1, 1))
        return super()._read(tensors, region, reader)._replace(outer_scale=outer_scale)

    def _store(self, groups: Tensor) -> dict[str, Tensor]:
        peaks = groups.abs().amax(2).clamp(min=SMALLEST_PEAK)
        outer_scale = peaks.max() / (_LARGEST * FP8_MAX)
        scale = (peaks / (_LARGEST * outer_scale)).clamp(2**-9, FP8_MAX).to(FP8)
        values = _round_to_e2m1(groups / (scale.float() * outer_scale)[..., None])
        return {self._values: values, "weight_scale": scale, self._outer: self._convert_outer(outer_scale)}

    def _convert_outer(self, outer_scale: Tensor) -> Tensor:
        """Between the factor and what is stored for it, either way."""
        return outer_scale


class Nvfp4(ModelOptNvfp4):
    _name = "compressed-tensors' NVFP4"
    _values = "weight_packed"
    _outer = "weight_global_scale"

    def _convert_outer(self, outer_scale: Tensor) -> Tensor:
        return 1 / outer_scale


class Mxfp4(_Fp4):
    _name = "MXFP4"
    _scale_dtype = torch.uint8

    def _store(self, groups: Tensor) -> dict[str, Tensor]:
        exponents = (groups.abs().amax(2).clamp(min=SMALLEST_PEAK) / _LARGEST).log2().ceil()
        values = _round_to_e2m1(groups / exponents.exp2()[..., None])
        return {self._values: values, "weight_scale": (exponents + _EXPONENT_BIAS).to(torch.uint8)}


def _round_to_e2m1(groups: Tensor) -> Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=groups.device)
    codes = torch.bucketize(groups.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2) + 8 * (groups < 0)
    return pack(codes.to(torch.uint8).flatten(1), bits=4)
