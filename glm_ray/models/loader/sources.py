"""Where tensors come from: safetensors files, a seeded generator, or nowhere."""

import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from glm_ray.config.model_config import SCALE_BLOCK, ModelConfig
from glm_ray.config.model_files import read_json
from glm_ray.errors import DeploymentError
from glm_ray.kernels.interface import FP8, FP8_MAX
from glm_ray.models.loader.layouts import Location, in_transformers

Shape = tuple[int, ...]
Region = tuple[slice, ...]


class Source(Protocol):
    def read(self, name: str, shape: Shape, region: Region) -> tuple[Tensor, Tensor | None]:
        """A region of the tensor, and if it is FP8 all of its scales: [out, 1], or a grid of blocks."""


def _block_grid(shape: Shape) -> Shape:
    return tuple(-(-size // SCALE_BLOCK) for size in shape)


def _check_shape(location: Location, stored_shape: Shape, shape: Shape) -> None:
    found, expected = f"Tensor {location.name} has shape {list(stored_shape)}", (location.parts * shape[0], *shape[1:])
    if location.expert is None:
        if stored_shape != expected:
            raise DeploymentError(f"{found}, but config.json implies {list(expected)}.")
    elif stored_shape[1:] != expected:
        raise DeploymentError(f"{found}, but config.json implies {list(expected)} for each expert.")
    elif location.expert >= stored_shape[0]:
        raise DeploymentError(f"{found}, which is fewer experts than n_routed_experts in config.json.")


class Safetensors:
    """Files are mapped, so a rank copies only the regions that it asks for."""

    def __init__(self, folder: Path, draft_layer: int | None = None) -> None:
        self._folder, self._draft_layer = folder, draft_layer
        index = read_json(folder / "model.safetensors.index.json", required=False).get("weight_map", {})
        has_shards = any((folder / file).exists() for file in set(index.values()))
        if not has_shards and (folder / "model.safetensors").exists():
            index = {}  # it came from the base model, with the other JSON files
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
        location = self._locate(name)
        stored = self._files[location.name].get_slice(location.name)
        stored_shape, dtype = tuple(stored.get_shape()), stored.get_dtype()
        _check_shape(location, stored_shape, shape)
        is_fp8 = dtype == "F8_E4M3" and len(shape) == 2
        if not is_fp8 and dtype not in ("BF16", "F16", "F32"):
            raise DeploymentError(f"Tensor {location.name} is {dtype}; it should be BF16, F16, F32 or F8_E4M3.")
        first_row = location.part * shape[0]
        region = (slice(first_row + region[0].start, first_row + region[0].stop), *region[1:])
        values = stored[region] if location.expert is None else stored[location.expert, *region]
        return values, self._scale(location, stored_shape) if is_fp8 else None

    def _locate(self, name: str) -> Location:
        locations = Location(name), in_transformers(name)
        for location in locations:
            if location.name in self._files:
                return location
        hint = "".join(
            {f" Its file, {self._absent[at.name]}, is missing." for at in locations if at.name in self._absent}
        )
        if f".layers.{self._draft_layer}." in name:
            hint += " To serve without the draft (MTP) layer, set speculative_tokens: 0."
        raise DeploymentError(f"The checkpoint in {self._folder} has no tensor {name}.{hint}")

    def _scale(self, location: Location, stored_shape: Shape) -> Tensor:
        name, (*experts, rows, columns) = location.name, stored_shape
        scale_name = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in self._files), None)
        if scale_name is None:
            raise DeploymentError(f"Tensor {name} is FP8, but {name}_scale and {name}_scale_inv are both missing.")
        scale = self._files[scale_name].get_tensor(scale_name)
        per_channel, per_block = [*experts, rows, 1], [*experts, *_block_grid((rows, columns))]
        if list(scale.shape) in (per_channel, per_channel[:-1]):
            scale = scale.reshape(per_channel)
        elif list(scale.shape) != per_block:
            raise DeploymentError(
                f"Tensor {scale_name} has shape {list(scale.shape)}; it should be {per_channel} "
                f"(per channel) or {per_block} (per block)."
            )
        elif location.parts > 1 and rows % (location.parts * SCALE_BLOCK):
            raise DeploymentError(
                f"Tensor {name} joins matrices of {rows // location.parts} rows, which are not whole blocks of "
                f"{SCALE_BLOCK}, so its scales are ambiguous. Save the experts one by one, or in bf16."
            )
        if location.expert is not None:
            scale = scale[location.expert]
        return scale.chunk(location.parts)[location.part].float()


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
