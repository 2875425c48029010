"""What a weight format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.distributed.group import Share
from glm_ray.kernels.interface import Weight
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.stored import Shape, StoredTensor, StoredTensors


class StoredMatrix(NamedTuple):
    """A matrix in a checkpoint. A format may keep it in several tensors, whose names it derives from `name`."""

    name: str  # as in an unquantised checkpoint
    shape: Shape  # [out, in], as config.json implies
    tensors: StoredTensors


class StoredBatch(NamedTuple):
    """Matrices that are read together. They differ only in their names and values."""

    name: str  # of the first
    shape: Shape  # of each
    tensors: dict[str, list[StoredTensor]]  # by the keys of `WeightFormat.find_tensors`, one for each matrix


class WeightFormat(ABC):
    description: str  # for messages

    # A rank's share of an MLP's neurons is padded with zeros to a multiple of this.
    neuron_alignment = 32

    @abstractmethod
    def mismatch(self, matrix: StoredMatrix) -> str | None:
        """Why the matrix is not stored in this format, or None if it is. This reads no weights."""

    @abstractmethod
    def find_tensors(self, matrix: StoredMatrix) -> dict[str, StoredTensor]:
        """Those that `load` reads, by keys of the format's choice. `mismatch` has found nothing."""

    @abstractmethod
    def load(self, batch: StoredBatch, rows: Share, columns: Share, reader: TensorReader) -> Weight:
        """One rank's share of each matrix, padded with zeros and stacked, as the experts' GEMM takes them."""

    @abstractmethod
    def concatenate(self, weights: Sequence[Weight]) -> Weight:
        """The rows of several with the same columns, one after another. They may be stacks."""

    @abstractmethod
    def dequantise(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        """The matrix [out, in] that the weight stands for."""

    @abstractmethod
    def quantise(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        """The tensors, by name, in which a checkpoint would store this float32 matrix."""

    @abstractmethod
    def empty(self, name: str, shape: Shape) -> dict[str, Tensor]:
        """The tensors that `quantise` would return, on the meta device."""


@dataclass
class Matrix:
    """A loaded weight, and the format that it came in."""

    format: WeightFormat
    weight: Weight

    def can_stack_with(self, other: "Matrix") -> bool:
        return self.format is other.format and self.weight.is_like(other.weight)
