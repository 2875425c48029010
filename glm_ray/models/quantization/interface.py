"""What a weight format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.distributed.group import Share
from glm_ray.kernels.interface import Weight
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.stored import Shape, StoredTensors

JoinTensors = Callable[[list[Tensor]], Tensor]  # such as torch.cat and torch.stack


class StoredMatrix(NamedTuple):
    """A matrix in a checkpoint. A format may keep it in several tensors, whose names it derives from `name`."""

    name: str  # as in an unquantised checkpoint
    shape: Shape  # [out, in], as config.json implies
    tensors: StoredTensors


class WeightFormat(ABC):
    description: str  # for messages

    # A rank's share of an MLP's neurons is padded with zeros to a multiple of this.
    neuron_alignment = 32

    @abstractmethod
    def mismatch(self, matrix: StoredMatrix) -> str | None:
        """Why the matrix is not stored in this format, or None if it is. This reads no weights."""

    @abstractmethod
    def load(self, matrix: StoredMatrix, rows: Share, columns: Share, reader: TensorReader) -> Weight:
        """One rank's share of the matrix, padded with zeros, as the GEMM takes it. `mismatch` has found nothing."""

    @abstractmethod
    def join(self, weights: Sequence[Weight], join_tensors: JoinTensors) -> Weight:
        """Make one operand of several with the same columns: concatenate their rows, or stack them as experts."""

    @abstractmethod
    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        """The matrix [out, in] that the weight stands for."""

    @abstractmethod
    def quantise(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        """The tensors, by name, in which a checkpoint would store this float32 matrix."""

    @abstractmethod
    def empty(self, name: str, shape: Shape) -> dict[str, Tensor]:
        """The tensors that `quantise` would return, on the meta device."""


class Matrix(NamedTuple):
    """A loaded weight, and the format that it came in."""

    format: WeightFormat
    weight: Weight

    def can_stack_with(self, other: "Matrix") -> bool:
        return self.format is other.format and self.weight.is_like(other.weight)
