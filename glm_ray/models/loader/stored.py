"""A checkpoint's tensors as they are stored, whatever format they hold."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from glm_ray.errors import DeploymentError
from glm_ray.models.loader.layouts import Location

Shape = tuple[int, ...]
Region = tuple[slice, ...]
SAFETENSORS_DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int32: "I32",
    torch.uint8: "U8",
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet. Where a checkpoint fuses several into one, this is one of them."""

    location: Location
    dtype: str  # as safetensors names it
    stored_shape: Shape  # of all that is stored under the location's name
    data: Any  # anything that gives a tensor when it is sliced

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def is_one_number(self) -> bool:
        return self.location.expert is None and math.prod(self.stored_shape) == 1

    def shape_mismatch(self, shape: Shape) -> str | None:
        """The shape () stands for a single number, however many axes it is stored with."""
        found = f"Tensor {self.name} has shape {list(self.stored_shape)}"
        if not shape:
            return None if self.is_one_number else f"{found}, but it should be a single number."
        expected = (self.location.parts * shape[0], *shape[1:])
        if self.location.expert is None:
            return None if self.stored_shape == expected else f"{found}, but config.json implies {list(expected)}."
        if self.stored_shape[1:] != expected:
            return f"{found}, but config.json implies {list(expected)} for each expert."
        if self.location.expert >= self.stored_shape[0]:
            return f"{found}, which is fewer experts than n_routed_experts in config.json."
        return None

    def read(self, region: Region | None = None) -> Tensor:
        """By default all of it."""
        if not self.stored_shape:
            return self.data[...]
        expert = self.location.expert
        num_rows = self.stored_shape[0 if expert is None else 1] // self.location.parts
        rows, *other_axes = region or [slice(0, num_rows)]
        first_row = self.location.part * num_rows
        region = (slice(first_row + rows.start, first_row + rows.stop), *other_axes)
        return self.data[region] if expert is None else self.data[expert, *region]


class StoredTensors(ABC):
    """Tensors by the names that the official releases give them."""

    @abstractmethod
    def find(self, name: str) -> StoredTensor | None: ...

    def explain_absence(self, name: str) -> str:
        return f"The checkpoint has no tensor {name}."

    def __getitem__(self, name: str) -> StoredTensor:
        if (tensor := self.find(name)) is None:
            raise DeploymentError(self.explain_absence(name))
        return tensor

    def mismatch(self, name: str, shape: Shape, dtypes: Sequence[str]) -> str | None:
        """None if there is such a tensor. Otherwise what is wrong, for the operator."""
        if (tensor := self.find(name)) is None:
            return self.explain_absence(name)
        if problem := tensor.shape_mismatch(shape):
            return problem
        if tensor.dtype not in dtypes:
            return f"Tensor {tensor.name} is {tensor.dtype}; it should be {' or '.join(dtypes)}."
        return None


class Source(Protocol):
    """Where weights come from: files, a random generator, or nowhere."""

    def tensors_for(self, name: str, shape: Shape) -> StoredTensors:
        """Tensors that include all those of the weight `name`. Only a source that makes them up needs `shape`."""
