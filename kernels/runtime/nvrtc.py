"""Compiles the CUDA files of `sm90/` with NVRTC, which comes with torch, and launches them.

A kernel takes one struct: any tensor maps, then pointers, then 4-byte numbers. Its constants are macros, and its block
is as large as its launch bounds. CUDA's bindings are imported where they are used: a CPU has no need of them.
"""

import ctypes
import hashlib
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import ahead, devices, launch
from glm_ray.kernels.runtime.architectures import Architecture

_FOLDER = Path(__file__).parents[1] / "sm90"
_MAX_ARGUMENT_BYTES = 512
_CHECKSUM_BYTES = 32
_REMEMBERED_MAPS = 4096


class CompiledKernel(NamedTuple):
    machine_code: bytes
    report: str  # the compiler's warnings, and the registers and stack that the kernel uses


def _checked(results: tuple[Any, ...]) -> Any:
    if results[0]:
        raise RuntimeError(f"CUDA reports {results[0].name}")
    return results[-1]


def cached_kernel(name: str, constants: dict[str, int], target: str) -> CompiledKernel:
    """Compiles the kernel unless Triton's cache has it. The key includes this file, for the compiler's options."""
    from cuda.bindings import nvrtc

    sources = [path.read_text() for path in (_FOLDER / f"{name}.cu", *sorted(_FOLDER.glob("*.cuh")), Path(__file__))]
    key = repr((sources, constants, target, nvrtc.nvrtcVersion()))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    entry = Path(path).read_bytes() if (path := cache.get_file(name)) else b""
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum == hashlib.sha256(content).digest():  # an entry may be missing, or cut short by a crash
        report, machine_code = content.split(b"\0", 1)
        return CompiledKernel(machine_code, report.decode())
    compiled = compile_kernel(name, constants, target)
    content = compiled.report.encode() + b"\0" + compiled.machine_code
    cache.put(hashlib.sha256(content).digest() + content, name)
    return compiled


def compile_kernel(name: str, constants: dict[str, int], target: str) -> CompiledKernel:
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram((_FOLDER / f"{name}.cu").read_bytes(), name.encode(), 0, [], []))
    options = [f"--gpu-architecture={target}", "--std=c++17", "--ptxas-options=-v", f"--include-path={_FOLDER}"]
    options += [f"-D{key}={value:d}" for key, value in constants.items()]
    (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
    _checked(nvrtc.nvrtcGetProgramLog(program, log))
    report = log.replace(b"\0", b"").decode()  # the cache separates the report from the code by a zero byte
    if failure:
        raise DeploymentError(f"NVRTC could not compile the kernel {name}: {report}")
    code = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, code))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return CompiledKernel(code, report)


def tensor_map(matrix: Tensor, counts: tuple[int, ...], steps: tuple[int, ...], plain_bytes: int = 0) -> bytes:
    """A TMA descriptor, for copying a box of 128 bytes from each of many rows into a swizzled tile in shared memory.

    The rows are those of four nested loops, the innermost first: `counts` of them, `steps` rows apart. A box starts at
    any multiple of the last step. With `plain_bytes` it is that wide instead, and not swizzled.
    """
    if matrix.is_meta:
        return b""
    return _encode_rows(matrix.data_ptr(), matrix.nbytes, matrix.size(-1) * matrix.itemsize, counts, steps, plain_bytes)


@lru_cache(_REMEMBERED_MAPS)
def _encode_rows(
    address: int, size_bytes: int, row_bytes: int, counts: tuple[int, ...], steps: tuple[int, ...], plain_bytes: int
) -> bytes:
    sizes = (row_bytes, *counts[:-1], size_bytes // row_bytes // steps[-1])
    return _encode(address, sizes, tuple(step * row_bytes for step in steps), counts, plain_bytes)


def page_map(cache: Tensor, tokens: int) -> bytes:
    """A TMA descriptor for `tokens` of one page of cache [pages, page size, ...], placed by byte, token and page."""
    if cache.is_meta:
        return b""
    page_bytes, token_bytes = (cache.stride(axis) * cache.itemsize for axis in (0, 1))
    sizes, strides = (token_bytes, cache.shape[1], 1, 1, len(cache)), (token_bytes, *[page_bytes] * 3)
    return _encode(cache.data_ptr(), sizes, strides, (tokens, 1, 1, 1))


@lru_cache(_REMEMBERED_MAPS)
def _encode(
    address: int, sizes: tuple[int, ...], strides: tuple[int, ...], counts: tuple[int, ...], plain_bytes: int = 0
) -> bytes:
    from cuda.bindings import driver

    swizzles, promotions = driver.CUtensorMapSwizzle, driver.CUtensorMapL2promotion
    swizzle, promotion = swizzles.CU_TENSOR_MAP_SWIZZLE_128B, promotions.CU_TENSOR_MAP_L2_PROMOTION_L2_256B
    if plain_bytes:  # fetching further ahead of a narrow box costs L2 more than it gains
        swizzle, promotion = swizzles.CU_TENSOR_MAP_SWIZZLE_NONE, promotions.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(sizes),
        address,
        *([driver.cuuint64_t(value) for value in values] for values in (sizes, strides)),
        *(
            [driver.cuuint32_t(value) for value in values]
            for values in ((plain_bytes or 128, *counts), [1] * len(sizes))
        ),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle,
        promotion,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(encoded).getPtr(), 128)


class _Variant:
    def __init__(
        self,
        name: str,
        constants: dict[str, int],
        architecture: Architecture,
        layout: str,
        uses_pdl: bool,
        is_persistent: bool,
    ) -> None:
        from cuda.bindings import driver

        launch.report_compilation(name)
        machine_code = cached_kernel(name, constants, architecture.nvrtc_target).machine_code
        module = _checked(driver.cuModuleLoadData(machine_code))
        self._function = function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        names = driver.CUfunction_attribute
        threads, static_bytes = (
            _checked(driver.cuFuncGetAttribute(attribute, function))
            for attribute in (names.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        )
        dynamic_bytes = architecture.shared_memory_bytes - static_bytes
        _checked(
            driver.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes)
        )
        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = int(uses_pdl and architecture.uses_pdl)
        self._config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ, config.gridDimZ = threads, 1, 1, 1
        self._max_blocks = 2**31
        if is_persistent:
            width = _checked(driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, function))
            config.gridDimX, config.gridDimY, config.sharedMemBytes = width, 1, dynamic_bytes
            self._max_blocks = width * _checked(driver.cuOccupancyMaxActiveClusters(function, config))
        config.attrs, config.numAttrs = [pdl], 1
        self._current_stream = devices.stream_getter()
        self._launch, self._layout = driver.cuLaunchKernelEx, struct.Struct(layout)
        # The driver copies the arguments, so every launch can use the same memory.
        self._arguments = ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES)
        self._pointer = ctypes.c_void_p(ctypes.addressof(self._arguments))

    def launch(self, grid: tuple[int, int], shared_bytes: int, *arguments: Any) -> None:
        self._layout.pack_into(self._arguments, 0, *arguments)
        config = self._config
        config.gridDimX, config.gridDimY, config.sharedMemBytes = min(grid[0], self._max_blocks), grid[1], shared_bytes
        config.hStream = self._current_stream()
        _checked(self._launch(config, self._function, ctypes.addressof(self._pointer), 0))


class Kernel:
    """The function `name` in the file of that name. Each set of constants is loaded once in a process.

    A kernel that `uses_pdl` may start before the previous one has ended, and calls `pdl_wait` before it reads that
    one's results. A persistent kernel has clusters that loop over the work, and gets only as many as the GPU holds.
    """

    def __init__(self, name: str, uses_pdl: bool = False, is_persistent: bool = False) -> None:
        self.name, self._options = name, (uses_pdl, is_persistent)
        self._variants: dict[tuple[int, ...], _Variant] = {}

    def runs_on(self, device: torch.device) -> bool:
        return self.name in devices.architecture(device).tuned_kernels

    def __call__(
        self,
        grid: tuple[int, int],
        shared_bytes: int,
        tensors: tuple[Tensor | None, ...],
        numbers: tuple[float, ...],
        maps: bytes = b"",
        **constants: int,
    ) -> None:
        key, first = tuple(constants.values()), tensors[0]
        assert first is not None
        if first.is_meta:
            target = devices.architecture(first.device).nvrtc_target
            ahead.request((self, key), lambda _: cached_kernel(self.name, constants, target))
            return
        if not (variant := self._variants.get(key)):
            layout = f"{len(maps)}s{len(tensors)}P" + "".join("f" if type(value) is float else "i" for value in numbers)
            architecture = devices.architecture(first.device)
            variant = self._variants[key] = _Variant(self.name, constants, architecture, layout, *self._options)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        variant.launch(grid, shared_bytes, maps, *pointers, *numbers)
