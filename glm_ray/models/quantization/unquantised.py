"""Weights in bf16, fp16 or fp32. They are converted to the model's dtype, and their inputs stay as they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glm_ray.distributed.group import Share
from glm_ray.kernels.interface import Weight
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.stored import Shape
from glm_ray.models.quantization.interface import JoinTensors, StoredMatrix, WeightFormat


class Unquantised(WeightFormat):
    description = "unquantised"

    def mismatch(self, matrix: StoredMatrix) -> str | None:
        return matrix.tensors.mismatch(matrix.name, matrix.shape, ("BF16", "F16", "F32"))

    def load(self, matrix: StoredMatrix, rows: Share, columns: Share, reader: TensorReader) -> Weight:
        return Weight(reader.read_share(matrix.tensors[matrix.name], [rows, columns]).to(reader.dtype))

    def join(self, weights: Sequence[Weight], join_tensors: JoinTensors) -> Weight:
        return Weight(join_tensors([weight.values for weight in weights]))

    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return weight.values

    def quantise(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        return {name: matrix.bfloat16()}

    def empty(self, name: str, shape: Shape) -> dict[str, Tensor]:
        return {name: torch.empty(shape, dtype=torch.bfloat16, device="meta")}
