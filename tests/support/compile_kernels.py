"""Compiles every Triton kernel for one card, at GLM-4.6's shapes, without a card.

    python -m tests.support.compile_kernels CAPABILITY SHARED_MEMORY_BYTES

The real launchers run, on tensors without memory, so what is compiled is what would be launched.
Prints each kernel's name and shared memory as JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from glm_ray.kernels import experts, gemm, norm, rope, sample, tiles, top_k
from glm_ray.kernels.operands import FP8, Heads, Routing, SamplingTable, Weight

BF16, F32, I32 = torch.bfloat16, torch.float32, torch.int32


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(form, *shape):
    *count, rows, columns = shape
    if form == "plain":
        return Weight(empty(*shape))
    block = (1, columns) if form == "channel" else (128, 128)
    return Weight(empty(*shape, dtype=FP8), empty(*count, rows // block[0], columns // block[1], dtype=F32), block[1])


def launch_products(form, rows, num_experts=160, top_k=8):
    """The kernels that choose a variant by the number of rows, and the norm that feeds them."""
    dense = weight(form, 6144, 5120)
    gate_up, down = weight(form, num_experts, 768, 5120), weight(form, num_experts, 5120, 384)
    plain, x = norm.add_rms_norm(empty(rows, 5120), empty(rows, 5120), empty(5120), 1e-5, dense.input_group)
    gemm.linear(x, dense, BF16, empty(6144))
    gemm.swiglu(x, dense, BF16)
    experts.routed_experts(x, empty(rows, top_k, dtype=I32), empty(rows, top_k, dtype=F32), gate_up, down, plain)


def launch_all():
    for form in ("plain", "channel", "block"):
        for exponent in range(15):
            launch_products(form, 2**exponent)
    for routing in (Routing(8), Routing(8, "softmax", renormalise=False, num_groups=8, kept_groups=4)):
        top_k.grouped_top_k(empty(4, 160, dtype=F32), empty(160, dtype=F32), routing)
    ids, cache = empty(4, dtype=I32), empty(9, 64, 2, 2, 128)
    rope.rope_and_store(
        empty(4, 3584), Heads(24, 2, 128), empty(2, 128), 1e-5, empty(9, 64, dtype=F32), ids, ids, cache
    )
    sample.sample(empty(4, 151552, dtype=F32), ids, ids, SamplingTable(empty(4, 3, dtype=F32), empty(4, 3, dtype=I32)))


def main(capability, shared_memory_bytes):
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(card)
    tiles.shared_memory_bytes = lambda _: shared_memory_bytes
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        """Returns nothing, so the launcher has no compiled kernel to call next time."""
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = (kernel.name, kernel.metadata.shared)

    triton.JITFunction.run = compile_only
    launch_all()
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
