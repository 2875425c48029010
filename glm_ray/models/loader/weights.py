"""What a layer loads its weights with. Each call names a tensor, its whole shape, and this rank's share of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from glm_ray.config.model_config import ModelConfig
from glm_ray.distributed.group import Share
from glm_ray.errors import DeploymentError
from glm_ray.kernels.interface import Weight
from glm_ray.log import logger
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Shapes
from glm_ray.models.loader.stored import Shape
from glm_ray.models.quantization.formats import UNQUANTISED, checked_format, format_of
from glm_ray.models.quantization.interface import JoinTensors, Matrix, StoredMatrix


def whole(size: int, padded_size: int | None = None) -> Share:
    """All of an axis, which every rank holds."""
    return Share(0, size, padded_size or size)


class WeightLoader:
    def __init__(self, reader: TensorReader, config: ModelConfig, quantises_activations: bool = False) -> None:
        self._quantises_activations = quantises_activations
        self._reader, self._config, self._declared = reader, config, config.quantisation.schemes
        self._expected_formats = set(map(format_of, [None, *self._declared]))
        self.neuron_alignment = max(weight_format.neuron_alignment for weight_format in self._expected_formats)

    def vector(self, name: str, size: int, share: Share | None = None) -> Tensor:
        """A norm's weight or a bias, in the model's dtype."""
        return self.float32(name, (size,), share).to(self._reader.dtype)

    def float32(self, name: str, shape: Shape, rows: Share | None = None) -> Tensor:
        """A small tensor that no checkpoint quantises."""
        stored = self._stored(name, shape)
        if problem := UNQUANTISED.mismatch(stored):
            raise DeploymentError(problem)
        shares = [rows or whole(shape[0]), *map(whole, shape[1:])]
        return self._reader.read_share(stored.tensors[name], shares).float()

    def matrix(self, name: str, shape: Shape, rows: Share | None = None, columns: Share | None = None) -> Matrix:
        """A matrix [out, in] that stays in its stored format."""
        stored = self._stored(name, shape)
        weight_format = checked_format(stored, self._config.scheme_of(name), self._declared)
        if weight_format not in self._expected_formats:
            self._expected_formats.add(weight_format)
            logger.warning(
                "Tensor %s is %s, though by config.json the weights are %s. It loads, but the memory plan goes by "
                "config.json.",
                name,
                weight_format.description,
                " and ".join(format_of(scheme).description for scheme in self._declared) or UNQUANTISED.description,
            )
        weight = weight_format.load(stored, rows or whole(shape[0]), columns or whole(shape[1]), self._reader)
        return Matrix(weight_format, weight if self._quantises_activations else replace(weight, input_group=None))

    def dequantised(self, name: str, shape: Shape, rows: Share | None = None, columns: Share | None = None) -> Tensor:
        """A matrix [out, in] in the model's dtype, whatever format it is stored in."""
        return self._dequantise(self.matrix(name, shape, rows, columns))

    def concatenate(self, matrices: Sequence[Matrix]) -> Matrix:
        """The matrices' rows one after another, for one GEMM."""
        return self._join(matrices, torch.cat)

    def stack_experts(self, count: int, load_expert: Callable[[int], Sequence[Matrix]]) -> list[Matrix]:
        """One matrix [experts, out, in] for each of an expert's matrices."""
        if isinstance(self._reader.source, Shapes):
            # Without values the experts are all alike, and a model has up to 20,000, so the first stands for all.
            def repeat(tensors: list[Tensor]) -> Tensor:
                return tensors[0].new_empty((count, *tensors[0].shape))

            return [self._join([matrix], repeat) for matrix in load_expert(0)]
        experts = [load_expert(expert) for expert in range(count)]
        return [self._join(matrices, torch.stack) for matrices in zip(*experts, strict=True)]

    def _stored(self, name: str, shape: Shape) -> StoredMatrix:
        return StoredMatrix(name, shape, self._reader.tensors_for(name, shape))

    def _join(self, matrices: Sequence[Matrix], join_tensors: JoinTensors) -> Matrix:
        weight_format = matrices[0].format
        if any(matrix.format is not weight_format for matrix in matrices):  # one GEMM can't mix formats
            return Matrix(UNQUANTISED, Weight(join_tensors([self._dequantise(matrix) for matrix in matrices])))
        return Matrix(weight_format, weight_format.join([matrix.weight for matrix in matrices], join_tensors))

    def _dequantise(self, matrix: Matrix) -> Tensor:
        return matrix.format.dequantise(matrix.weight, self._reader.dtype)
