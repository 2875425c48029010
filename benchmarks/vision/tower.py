"""The tower alone, beside transformers' with the same random weights."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from transformers import Glm5NextVisionConfig, Glm5NextVisionModel
from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil

from glm_ray.config.checkpoint_files import UNSHARDED_FILE, read_json
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.config.vision import TOWER_ROOT, VisionConfig
from glm_ray.kernels import reference
from glm_ray.kernels.interface import KernelBackend
from glm_ray.kernels.runtime.dispatch import backend_for
from glm_ray.models.families import build_tower
from glm_ray.models.interface import RankContext
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Safetensors
from glm_ray.models.vision.tower import VisionTower
from glm_ray.tools.doctor.operands import row_errors

_FLOAT32_TOLERANCE = 1e-3
_MAX_ERROR_RATIO = 1.5  # of ours to transformers', both in bf16


class Errors(NamedTuple):
    """Each is the largest relative distance of a token's embedding from that of the reference kernels, in float32."""

    ours: float
    theirs: float
    theirs_in_float32: float

    @property
    def are_small(self) -> bool:
        return self.theirs_in_float32 < _FLOAT32_TOLERANCE and self.ours < _MAX_ERROR_RATIO * self.theirs


class Comparison(NamedTuple):
    errors: Errors
    our_times_ms: list[float]
    their_times_ms: list[float]


class Towers:
    """Ours and transformers', each in bf16 and in float32."""

    def __init__(self, folder: Path, vision: VisionConfig, device: torch.device, scratch: Path) -> None:
        self._vision, self._device = vision, device
        section = read_json(folder / "config.json")["vision_config"]
        self._theirs, self._theirs_in_float32 = (_theirs(section, device, dtype) for dtype in ("bfloat16", "float32"))
        torch.manual_seed(0)
        weights = {name: _random_like(name, tensor) for name, tensor in self._theirs.state_dict().items()}
        self._theirs.load_state_dict(weights)
        self._theirs_in_float32.load_state_dict(weights)
        save_file({f"{TOWER_ROOT}.{name}": tensor for name, tensor in weights.items()}, scratch / UNSHARDED_FILE)

        def load(ops: KernelBackend, dtype: str) -> VisionTower:
            settings = Settings.parse({"model": str(folder), "dtype": dtype, "tensor_parallel_size": 1})
            context = RankContext.of(settings, read_config(folder), 0, ops, device)
            reader = TensorReader(Safetensors(scratch), device, context.dtype, lambda _: None)
            return build_tower(context, reader, vision)

        self._ours, self._reference = load(backend_for(device), "bfloat16"), load(reference, "float32")

    @torch.inference_mode()
    def compare(self, canvas: Image.Image, repeats: int) -> Comparison:
        """Inputs start on the device. transformers' are already normalised and cut into patches, and ours are not."""
        pixels = torch.tensor(np.asarray(canvas), device=self._device)
        patches, grid = self._preprocess(canvas)
        ours, theirs = partial(self._encode, self._ours, pixels), partial(self._theirs, patches.bfloat16(), grid)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            theirs_in_float32 = self._theirs_in_float32(patches, grid).pooler_output
        expected = self._encode(self._reference, pixels)
        results = ours(), theirs().pooler_output, theirs_in_float32
        errors = Errors(*(float(row_errors(result, expected).max()) for result in results))
        times_ms = [(self._time_ms(ours), self._time_ms(theirs)) for _ in range(repeats)]
        return Comparison(errors, [pair[0] for pair in times_ms], [pair[1] for pair in times_ms])

    def _preprocess(self, canvas: Image.Image) -> tuple[Tensor, Tensor]:
        vision = self._vision
        settings = vision.model_dump(include={"patch_size", "temporal_patch_size", "image_mean", "image_std"})
        settings |= {"do_resize": False, "merge_size": vision.spatial_merge_size}
        processor = Glm5NextImageProcessorPil(**settings)
        inputs = processor(canvas, return_tensors="pt").to(self._device)
        return inputs["pixel_values"], inputs["image_grid_thw"]

    def _encode(self, tower: VisionTower, pixels: Tensor) -> Tensor:
        rows, columns = (side // self._vision.token_side_pixels for side in pixels.shape[:2])
        return tower.merge(tower.run_blocks(tower.embed_patches(pixels), rows, columns, range(self._vision.depth)))

    def _time_ms(self, call: Callable[[], object]) -> float:
        """By the clock, since neither runs in a CUDA graph. The device is idle before it."""
        started_s = time.perf_counter()
        call()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - started_s) * 1e3


def _theirs(section: dict[str, Any], device: torch.device, dtype: str) -> Any:
    """Built in its dtype: a conversion would also round rope's frequencies, which `from_pretrained` doesn't."""
    config = Glm5NextVisionConfig(**section)
    with device:
        return Glm5NextVisionModel._from_config(config, dtype=getattr(torch, dtype), attn_implementation="sdpa").eval()


def _random_like(name: str, tensor: Tensor) -> Tensor:
    """Dummy weights would do for timing, but their norms and biases are all ones and zeros."""
    values = torch.randn_like(tensor)
    if tensor.ndim > 1:
        return values * tensor[0].numel() ** -0.5
    return values / 5 + (1 if name.endswith(".weight") else 0)
