"""Where tensors come from: safetensors files, a seeded generator, or nowhere."""

import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from glm_ray.errors import DeploymentError
from glm_ray.kernels.operands import FP8, FP8_MAX
from glm_ray.models.config import SCALE_BLOCK, ModelConfig
from glm_ray.models.config_files import read_json

Shape = tuple[int, ...]
Region = tuple[slice, ...]


class Source(Protocol):
    def read(self, name: str, shape: Shape, region: Region) -> tuple[Tensor, Tensor | None]:
        """A region of the tensor, and if it is FP8 all of its scales: [out, 1], or a grid of blocks."""


def _block_grid(shape: Shape) -> Shape:
    return tuple(-(-size // SCALE_BLOCK) for size in shape)


class Safetensors:
    """Files are mapped, so a rank copies only the regions that it asks for."""

    def __init__(self, folder: Path, draft_layer: int | None = None) -> None:
        self._folder, self._draft_layer = folder, draft_layer
        index = read_json(folder / "model.safetensors.index.json", required=False).get("weight_map", {})
        paths = [folder / name for name in set(index.values())] or list(folder.glob("*.safetensors"))
        if not paths:
            raise DeploymentError(f"{folder} has no .safetensors file. For random weights set load_format: dummy.")
        if draft_layer:
            paths.append(folder / "mtp.safetensors")  # some builds of GLM-4.7 leave it out of the index
        self._files: dict[str, Any] = {}
        self._absent = {name: file for name, file in index.items() if not (folder / file).exists()}
        self.paths = sorted(filter(Path.exists, set(paths)))
        for path in self.paths:
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise DeploymentError(f"Can't read {path}; it may be an unfinished download: {error}") from None
            names = file.keys()
            self._files |= {name: file for name in names if index.get(name, path.name) == path.name}

    def read(self, name: str, shape: Shape, region: Region) -> tuple[Tensor, Tensor | None]:
        if name not in self._files:
            hint = f" Its file, {self._absent[name]}, is missing." if name in self._absent else ""
            if f".layers.{self._draft_layer}." in name:
                hint += " To serve without the draft (MTP) layer, set speculative_tokens: 0."
            raise DeploymentError(f"The checkpoint in {self._folder} has no tensor {name}.{hint}")
        stored = self._files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise DeploymentError(
                f"Tensor {name} has shape {stored.get_shape()}, but config.json implies {list(shape)}."
            )
        dtype = stored.get_dtype()
        if dtype == "F8_E4M3" and len(shape) == 2:
            return stored[region], self._scale(name, shape)
        if dtype not in ("BF16", "F16", "F32"):
            raise DeploymentError(f"Tensor {name} is {dtype}; it should be BF16, F16, F32 or F8_E4M3.")
        return stored[region], None

    def _scale(self, name: str, shape: Shape) -> Tensor:
        for scale_name in (f"{name}_scale", f"{name}_scale_inv"):
            if scale_name in self._files:
                scale = self._files[scale_name].get_tensor(scale_name).float()
                if scale.shape in (shape[:1], (shape[0], 1)):
                    return scale.reshape(-1, 1)
                if scale.shape == _block_grid(shape):
                    return scale
                raise DeploymentError(
                    f"Tensor {scale_name} has shape {list(scale.shape)}; it should be [{shape[0]}, 1] "
                    f"(per channel) or {list(_block_grid(shape))} (per block)."
                )
        raise DeploymentError(f"Tensor {name} is FP8, but {name}_scale and {name}_scale_inv are both missing.")


class Dummy:
    """Random weights, seeded by name and drawn whole, so that every split holds the same model.

    Matrices are normal(0, 0.02) and the embedding normal(0, 1): smaller ones would send every token to the
    same experts. Norms and scales are 1, and biases 0.
    """

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        self._generator = torch.Generator(device)

    def read(self, name: str, shape: Shape, region: Region) -> tuple[Tensor, Tensor | None]:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith((".weight", "_scale"))))[region], None
        self._generator.manual_seed(zlib.crc32(name.encode()))
        deviation = 1.0 if "embed_tokens" in name else 0.02
        values = torch.empty(shape, device=self._device).normal_(0, deviation, generator=self._generator)
        if self._config.quantisation is None or not self._config.quantises(name):
            return values[region].bfloat16(), None
        if self._config.quantisation == "channel":
            scale = spread = values.abs().amax(1, keepdim=True) / FP8_MAX
        else:
            rows, columns = _block_grid(shape)
            sizes = functional.pad(values.abs(), (0, -shape[1] % SCALE_BLOCK, 0, -shape[0] % SCALE_BLOCK))
            scale = sizes.view(rows, SCALE_BLOCK, columns, SCALE_BLOCK).amax((1, 3)) / FP8_MAX
            spread = scale.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
        return (values / spread[: shape[0], : shape[1]])[region].to(FP8), scale


class Shapes:
    """Tensors without memory, in the formats of the family's official releases."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config

    def read(self, name: str, shape: Shape, region: Region) -> tuple[Tensor, Tensor | None]:
        if len(shape) != 2 or self._config.quantisation is None or not self._config.quantises(name):
            return torch.empty(shape, dtype=torch.bfloat16, device="meta")[region], None
        grid = (shape[0], 1) if self._config.quantisation == "channel" else _block_grid(shape)
        return torch.empty(shape, dtype=FP8, device="meta")[region], torch.empty(grid, device="meta")
