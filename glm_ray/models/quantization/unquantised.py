"""Weights in bf16, fp16 or fp32. They are converted to the model's dtype, and their inputs stay as they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glm_ray.distributed.group import Share
from glm_ray.kernels.interface import Weight
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.stored import Shape, StoredTensor
from glm_ray.models.quantization.interface import StoredBatch, StoredMatrix, WeightFormat


class Unquantised(WeightFormat):
    description = "unquantised"

    def mismatch(self, matrix: StoredMatrix) -> str | None:
        return matrix.tensors.mismatch(matrix.name, matrix.shape, ("BF16", "F16", "F32"))

    def find_tensors(self, matrix: StoredMatrix) -> dict[str, StoredTensor]:
        return {"values": matrix.tensors[matrix.name]}

    def load(self, batch: StoredBatch, rows: Share, columns: Share, reader: TensorReader) -> Weight:
        return Weight(reader.read_share(batch.tensors["values"], [rows, columns]).to(reader.dtype))

    def concatenate(self, weights: Sequence[Weight]) -> Weight:
        return Weight(torch.cat([weight.values for weight in weights], -2))

    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return weight.values

    def quantise(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        return {name: matrix.bfloat16()}

    def empty(self, name: str, shape: Shape) -> dict[str, Tensor]:
        return {name: torch.empty(shape, dtype=torch.bfloat16, device="meta")}
