"""Launches Triton kernels with little host time: a short prompt waits for its launches, not for the GPU."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import ahead, devices

_listener = ContextVar[Callable[[str], None] | None]("listener", default=None)
LAUNCHERS: list["Launcher"] = []  # one for each Triton kernel that has been imported


@triton.jit
def pdl_wait() -> None:
    """Every kernel must call this before it touches memory.

    With programmatic dependent launch (PDL), a kernel starts while the one before it still runs. This waits for that
    one to end, and lets the next one start.
    """
    if target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def pdl_release() -> None:
    """Before `pdl_wait`, lets the next kernel start at once: for a short kernel that a large GEMM follows.

    The next then can't assume that the kernel before this one has ended.
    """
    if target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_and_pdl_wait(weights: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """As `pdl_wait`, but first loads weights, which no kernel changes."""
    loaded = tl.load(weights, inside, 0.0)
    pdl_wait()
    return loaded


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def whole_tile(size: int, key: str, minimum: int = 16) -> int:
    """Checks a dimension that a kernel takes as one tile. `key` is its name in config.json."""
    if size < minimum or size & (size - 1):
        raise DeploymentError(f"{key} is {size}, but a GPU needs a power of two from {minimum} up: set device: cpu.")
    return size


def on_compilation(notify: Callable[[str], None]) -> None:
    """Calls `notify` with a kernel's name, whenever this thread needs a variant of it that the process doesn't have."""
    _listener.set(notify)
    triton.knobs.runtime.jit_cache_hook = lambda **details: report_compilation(details["fn"].name)


def report_compilation(name: str) -> None:
    if notify := _listener.get():
        notify(name)


def compile_options(warps: int, stages: int) -> dict[str, Any]:
    """Triton's default for fusing multiplies with adds depends on its release, and so would speed and rounding."""
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}


@cache
def _settle_cache_keys() -> None:
    """Triton's key for a kernel depends on which others it has hashed before, and threads would take any order."""
    for launcher in sorted(LAUNCHERS, key=lambda launcher: launcher.kernel.fn.__name__):
        getattr(launcher.kernel, "cache_key", None)  # the interpreter has none


def _cache_launcher(variant: Any) -> None:
    """Builds a variant's C launcher only to put it in Triton's cache, from which the first launch loads it.

    Triton 3.6 gives every launcher's C module the same name, so threads that load at once can get each other's.
    """
    triton.runtime.driver.active.launcher_cls(variant.src, variant.metadata)


def direct_launch(compiled: Any) -> Callable[..., None]:
    """A function of a grid and the arguments of a compiled Triton kernel, with addresses in place of tensors.

    `compiled[grid]` would look up the device, describe the launch for hooks, and ask the driver about each address.
    """
    run, current_stream = compiled.run, devices.stream_getter()  # asking for `run` loads the function
    function, metadata = compiled.function, compiled.packed_metadata

    def launch(grid: tuple[int, int], *arguments: Any) -> None:
        run(grid[0], grid[1], 1, current_stream(), function, metadata, None, None, None, *arguments)

    return launch


class Launcher:
    """Decorates a kernel whose parameters are tensors, then integers, then constants.

    Triton inspects every argument of every call to find the compiled variant. This remembers it under a
    cheaper key. A process uses one GPU, so the key doesn't name it. Nor does it name the integers, so each must be
    unspecialised, or always a multiple of 16. On meta tensors it launches nothing: see `ahead`.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        LAUNCHERS.append(self)
        self.variants: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(
        self,
        grid: tuple[int, int],
        tensors: tuple[Tensor | None, ...],
        constants: tuple[Any, ...],
        integers: tuple[int, ...] = (),
        warps: int = 4,
        stages: int = 3,
    ) -> None:
        first = tensors[0]
        assert first is not None
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        kinds = [None if x is None else (x.dtype, address % 16) for x, address in zip(tensors, addresses, strict=True)]
        key = (constants, warps, stages, *kinds)
        if launch := self.variants.get(key):
            if not first.is_meta:
                launch(grid, *addresses, *integers, *constants)
            return
        _settle_cache_keys()
        options = compile_options(warps, stages) | {"launch_pdl": devices.architecture(first.device).uses_pdl}
        if first.is_meta:
            compile_only = partial(self.kernel.run, *tensors, *integers, *constants, grid=grid, warmup=True, **options)
            ahead.request((self, key), lambda _: _cache_launcher(compile_only()))
        elif compiled := self.kernel[grid](*tensors, *integers, *constants, **options):  # the interpreter returns none
            self.variants[key] = direct_launch(compiled)
