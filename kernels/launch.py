"""Launches Triton kernels with little host time: a short prompt waits for its launches, not for the card."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from glm_ray.errors import DeploymentError

HOPPER = (9, 0)
_listeners: list[Callable[[str], None]] = []


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER


@triton.jit
def follow() -> None:
    """Every kernel begins with this. On Hopper it is launched while the one before it runs, and here waits for that."""
    if target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def ceil_div(count: int, size: int) -> int:
    """Triton's own helpers also work inside kernels, which makes them slow to call."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def whole_tile(size: int, key: str, least: int = 16) -> int:
    """A dimension that a kernel takes in one piece. `key` is its name in config.json."""
    if size < least or size & (size - 1):
        raise DeploymentError(f"{key} is {size}, but a GPU needs a power of two from {least} up: set device: cpu.")
    return size


def on_compilation(notify: Callable[[str], None]) -> None:
    """Calls `notify` with a kernel's name, whenever this process needs a variant of it that it doesn't have."""
    _listeners[:] = [notify]
    triton.knobs.runtime.jit_cache_hook = lambda **details: notify(details["fn"].name)


def report_compilation(name: str) -> None:
    for notify in _listeners:
        notify(name)


def compile_options(warps: int, stages: int) -> dict[str, Any]:
    """Triton's default for fusing products with sums depends on its release, and speed and rounding would follow it."""
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}


class Launcher:
    """Decorates a kernel whose parameters are tensors, then integers, then constants.

    Triton inspects every argument of every call to find the compiled variant. This remembers it under a
    cheaper key. A process uses one card, so the key doesn't name it. Nor does it name the integers, so each must be
    unspecialised, or always a multiple of 16. On tensors without memory it launches nothing.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.variants: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self,
        grid: tuple[int, int],
        tensors: tuple[Tensor | None, ...],
        constants: tuple[Any, ...],
        integers: tuple[int, ...] = (),
        warps: int = 4,
        stages: int = 3,
    ) -> None:
        if tensors[0] is not None and tensors[0].is_meta:
            return
        kinds = [None if each is None else (each.dtype, each.data_ptr() % 16) for each in tensors]
        key = (constants, warps, stages, *kinds)
        if compiled := self.variants.get(key):
            compiled[*grid, 1](*tensors, *integers, *constants)
        else:  # always, in the interpreter
            is_early = tensors[0] is not None and is_hopper(tensors[0].device)
            options = compile_options(warps, stages) | {"launch_pdl": is_early}
            self.variants[key] = self.kernel[grid](*tensors, *integers, *constants, **options)
