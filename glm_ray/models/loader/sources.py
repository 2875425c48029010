"""Where tensors come from: safetensors files, a seeded generator, or nowhere."""

import zlib
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from glm_ray.config.checkpoint_files import DRAFT_FILE, read_index
from glm_ray.config.model_config import ModelConfig
from glm_ray.errors import DeploymentError
from glm_ray.models.loader.files import Header, map_file, read_header
from glm_ray.models.loader.layouts import Location, in_transformers
from glm_ray.models.loader.stored import SAFETENSORS_DTYPES, TORCH_DTYPES, Shape, StoredTensor, StoredTensors
from glm_ray.models.quantization.formats import format_of

_MAPPED_FILES = 16  # each holds a file descriptor, and page tables for what has been read of it


class Safetensors(StoredTensors):
    """A checkpoint's folder. Its files are mapped, so a rank copies only the regions that it reads."""

    def __init__(self, folder: Path, draft_layer: int | None = None) -> None:
        self._folder = folder
        self._draft_layer = draft_layer
        index = read_index(folder)
        paths = [folder / file for file in set(index.values())] or list(folder.glob("*.safetensors"))
        if not paths:
            raise DeploymentError(f"{folder} has no .safetensors file. For random weights set load_format: dummy.")
        if draft_layer:
            paths.append(folder / DRAFT_FILE)
        self.paths = sorted(path for path in set(paths) if path.exists())
        missing_files = {file for file in set(index.values()) if not (folder / file).exists()}
        self._missing_file_of = {name: file for name, file in index.items() if file in missing_files}
        self._header_of: dict[str, Header] = {}
        for path in self.paths:
            header, file = read_header(path), path.name
            # If two files hold a tensor, the index says which one counts.
            self._header_of |= {name: header for name in header.entries if index.get(name, file) == file}
        self._map_file = lru_cache(_MAPPED_FILES)(map_file)

    def tensors_for(self, name: str, shape: Shape) -> StoredTensors:
        return self

    def find(self, name: str) -> StoredTensor | None:
        location = Location(name) if name in self._header_of else in_transformers(name)
        if (header := self._header_of.get(location.name)) is None:
            return None
        entry = header.entries[location.name]
        return StoredTensor(location, entry.dtype, entry.shape, partial(self._open, header, location.name))

    def _open(self, header: Header, name: str) -> np.ndarray:
        entry = header.entries[name]
        if (dtype := TORCH_DTYPES.get(entry.dtype)) is None:
            raise DeploymentError(f"Tensor {name} is {entry.dtype}, which glm-ray can't read.")
        file = self._map_file(header.path, header.file_bytes)
        return np.ndarray(entry.shape, f"u{dtype.itemsize}", file, header.data_start + entry.data_offsets[0])

    def explain_absence(self, name: str) -> str:
        message = f"The checkpoint in {self._folder} has no tensor {name}."
        if file := self._missing_file_of.get(name) or self._missing_file_of.get(in_transformers(name).name):
            message += f" Its file, {file}, is missing."
        if f".layers.{self._draft_layer}." in name:
            message += " To do without the draft (MTP) layer, set speculative_tokens: 0 or speculative_method: ngram."
        return message


class Dummy:
    """Random weights, seeded by name and drawn whole, so that every split holds the same model."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._generator = torch.Generator(device)

    def tensors_for(self, name: str, shape: Shape) -> StoredTensors:
        if len(shape) == 1:
            is_factor = name.endswith((".weight", "_scale"))  # of a norm or of mHC; the other vectors are biases
            return _InMemory({name: torch.full(shape, 1.0 if is_factor else 0.0)})
        return _InMemory(format_of(self._config.scheme_of(name)).quantise(name, self.draw(name, shape)))

    def draw(self, name: str, shape: Shape) -> Tensor:
        """Embeddings as small as the other matrices would send every token to the same experts."""
        self._generator.manual_seed(zlib.crc32(name.encode()))
        deviation = 1.0 if "embed_tokens" in name else 0.02
        return torch.empty(shape, device=self._device).normal_(0, deviation, generator=self._generator)


class Shapes:
    """Tensors without memory, for the memory plan."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config

    def tensors_for(self, name: str, shape: Shape) -> StoredTensors:
        return _InMemory(self.empty(name, shape))

    def empty(self, name: str, shape: Shape) -> dict[str, Tensor]:
        return format_of(self._config.scheme_of(name)).empty(name, shape)


class _InMemory(StoredTensors):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def find(self, name: str) -> StoredTensor | None:
        if (tensor := self._tensors.get(name)) is None:
            return None
        return StoredTensor(Location(name), SAFETENSORS_DTYPES[tensor.dtype], tuple(tensor.shape), lambda: tensor)
