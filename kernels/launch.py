"""Launches Triton kernels with little host time: a short prompt waits for its launches, not for the card."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from glm_ray.errors import DeploymentError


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
    """Calls `notify` with a Triton kernel's name, whenever this process needs a variant of it that it doesn't have."""
    import triton

    triton.knobs.runtime.jit_cache_hook = lambda **details: notify(details["fn"].name)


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
            self.variants[key] = self.kernel[grid](*tensors, *integers, *constants, num_warps=warps, num_stages=stages)
