"""A checkpoint's tensors as they are stored, whatever format they hold."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from glm_ray.errors import DeploymentError
from glm_ray.models.loader.layouts import Location

Shape = tuple[int, ...]
Region = tuple[slice, ...]
TORCH_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
SAFETENSORS_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class StoredTensor(NamedTuple):
    """A tensor that has not been read yet. Where a checkpoint fuses several into one, this is one of them."""

    location: Location
    dtype: str  # as safetensors names it
    stored_shape: Shape  # of all that is stored under the location's name
    open: Callable[[], Tensor | np.ndarray]  # gives all of that. A file's is an array of integers of the dtype's size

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

    def view(self, region: Region | None = None) -> Any:
        """By default all of it. This copies nothing, and is of the type that `open` gives."""
        data, (_, expert, part, parts) = self.open(), self.location
        if expert is not None:
            data = data[expert]
        if parts > 1:
            num_rows = len(data) // parts
            data = data[part * num_rows : (part + 1) * num_rows]
        return data[region] if region else data

    def read(self) -> Tensor:
        """All of it, for a check on the host."""
        data = self.view()
        return data if isinstance(data, Tensor) else torch.from_numpy(data.copy()).view(TORCH_DTYPES[self.dtype])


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
