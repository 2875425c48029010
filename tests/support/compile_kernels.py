"""Compiles the Triton kernels for one GPU, without that GPU.

    python -m tests.support.compile_kernels CAPABILITY first|all

`first` takes only the first variant of each kernel. What is compiled stays in Triton's cache, for the next run.
Prints each variant's name, shared and tensor memory, and number of miscompiled descriptor words, as JSON.
"""

import json
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.launch import Launcher, compile_options
from glm_ray.kernels.runtime.nvrtc import Kernel
from tests.support.descriptors import disassemble, undefined_descriptor_words
from tests.support.launches import launch_all


def main(capability, all_variants):
    gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(gpu)
    compiled, launchers = {}, set()

    def compile_only(launcher, grid, tensors, constants, integers=(), warps=4, stages=3):
        if launcher in launchers and not all_variants:
            return
        launchers.add(launcher)
        arguments = (*tensors, *integers, *constants)
        kernel = launcher.kernel.run(*arguments, grid=grid, warmup=True, **compile_options(warps, stages))
        assert kernel.metadata.enable_fp_fusion
        if kernel.hash not in compiled:
            listing = disassemble(kernel.asm["cubin"]) if capability == 90 and kernel.name != "_gemm" else ""
            compiled[kernel.hash] = {
                "name": kernel.name,
                "shared_bytes": kernel.metadata.shared,
                "tensor_columns": kernel.metadata.tmem_size or 0,
                "undefined_words": undefined_descriptor_words(listing),
            }

    Launcher.__call__ = compile_only
    Kernel.__call__ = lambda *_, **__: None
    devices.multiprocessors = lambda _: 132
    # Each CUDA kernel leaves some operands to the Triton kernel that it replaces, and may need others to feed it.
    native = ARCHITECTURES[capability]
    for architecture in dict.fromkeys([native._replace(tuned_kernels=frozenset()), native]):
        devices.architecture = lambda _, architecture=architecture: architecture
        launch_all()
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), {"first": False, "all": True}[sys.argv[2]])
