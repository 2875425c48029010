"""Compiles every Triton kernel for one GPU, at real models' shapes, without a GPU.

    python -m tests.support.compile_kernels CAPABILITY

The real launchers run, on tensors without memory, so what is compiled is what would be launched.
Prints each kernel's name, shared memory and miscompiled descriptors as JSON.
"""

import json
import sys
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from glm_ray.kernels.interface import (
    FP8,
    Activations,
    AllReduceBuffers,
    AttentionMetadata,
    Heads,
    HostAttentionMetadata,
    IndexKeyWeights,
    KdaWeights,
    MhcWeights,
    MlaCache,
    Routing,
    Runs,
    SamplingTable,
    Selection,
    Weight,
)
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.launch import Launcher, compile_options
from glm_ray.kernels.triton import (
    attention,
    batched_gemm,
    custom_all_reduce,
    experts,
    gemm,
    gqa_decode,
    index_keys,
    index_scores,
    kda,
    kda_chunks,
    kda_verify,
    mhc,
    mla,
    mla_store,
    norm,
    process_logits,
    rope,
    sample,
    selection,
    top_k,
    windows,
)
from tests.support.descriptors import disassemble, undefined_descriptor_words

BF16, F32, I32 = torch.bfloat16, torch.float32, torch.int32


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(form, *shape):
    *count, rows, columns = shape
    if form == "plain":
        return Weight(empty(*shape))
    block = (1, columns) if form == "channel" else (128, 128)
    return Weight(empty(*shape, dtype=FP8), empty(*count, rows // block[0], columns // block[1], dtype=F32), block[1])


def launch_gemms(form, tokens, num_experts=160, top_k=8):
    """The kernels that choose a variant by the number of tokens, and the norm that feeds them."""
    dense = weight(form, 6144, 5120)
    gate_up, down = weight(form, num_experts, 768, 5120), weight(form, num_experts, 5120, 384)
    plain, x = norm.add_rms_norm(empty(tokens, 5120), empty(tokens, 5120), empty(5120), 1e-5, dense.input_group)
    gemm.linear(x, dense, BF16, empty(6144))
    gemm.swiglu(x, dense, BF16)
    experts.routed_experts(
        x, empty(tokens, top_k, dtype=I32), empty(tokens, top_k, dtype=F32), gate_up, down, BF16, plain
    )


def launch_mla(tokens, heads, rope, kv_dtype, pool):
    """With no `pool` attention is dense."""
    metadata = AttentionMetadata(*[empty(tokens, dtype=I32)] * 3, empty(9, 99, dtype=I32))
    cache = MlaCache(empty(9, 64, 512, dtype=kv_dtype), empty(9, 64, rope) if rope else None)
    cos_sin, chosen = empty(tokens, rope, dtype=F32) if rope else None, None
    mla_store.store_mla_cache(empty(tokens, 2688), empty(2048), 1e-5, 128, cos_sin, metadata.slot_mapping, cache)
    if rope:
        mla_store.rotate_ends(empty(tokens, heads, 256), cos_sin)
    if pool:
        chosen, keys = Selection(empty(tokens, 2048 // pool, dtype=I32), pool), empty(9, 64 // pool, 128, dtype=FP8)
        pool_bias, window = (empty(pool, 128, dtype=F32), empty(9, pool - 1, 288)) if pool > 1 else (None, None)
        weights, scores = IndexKeyWeights(empty(2, 128, dtype=F32), 1e-6, pool_bias), empty(tokens, 4096, dtype=F32)
        index_keys.store_index_keys(empty(tokens, 288), weights, cos_sin, metadata, keys, window)
        queries = index_keys.index_queries(empty(tokens, 32, 128), empty(tokens, 288), cos_sin, FP8)
        for one_sequence in (False, True):
            index_scores.index_scores(*queries, keys, metadata, chosen, 0, scores, one_sequence)
        selection.select_best(scores, metadata, chosen, 0, 64)
    mla.mla_attention(empty(heads, tokens, 512 + rope), cache, metadata, chosen, 1 / 16)


def launch_kda(tokens):
    weights = KdaWeights(empty(4, 6144, dtype=F32), empty(2048, dtype=F32), empty(16, dtype=F32), -5.0)
    qkv, out, window, slots = empty(tokens, 6144), empty(tokens, 2048), empty(9, 3, 6144), empty(tokens, dtype=I32)
    operands = (qkv, out, empty(tokens, 16), weights, empty(9, 16, 128, 128, dtype=F32), window)
    runs = Runs(0, *[empty(tokens, 4, dtype=I32)] * 3)
    kda.kda_decode(*operands, slots, out)
    kda_chunks.kda_chunks(*operands, runs, out)
    windows.slide_windows(qkv, window, slots, runs)
    kda_verify.kda_verify(*operands, slots, tokens, out, None)
    kda_verify.kda_verify(*operands, slots, tokens, None, slots[:1])
    windows.keep_windows(qkv, window, slots, slots[:1])
    kda.gated_norm(out, out, empty(128), 1e-5)


def launch_mhc(tokens):
    connection = MhcWeights(empty(24, 16384), empty(24, dtype=F32), empty(24, dtype=F32), 1e-6, 20)
    update, gates = empty(tokens, 4096), empty(tokens, 20, dtype=F32)
    mhc.mhc_mix(empty(tokens, 4, 4096), update, gates, connection, empty(4096), 1e-5, 128)


def launch_all():
    launch_mla(4, 20, 64, BF16, pool=None)
    launch_mla(4, 20, 64, FP8, pool=None)
    launch_mla(4, 16, 64, BF16, pool=1)
    launch_mla(4, 16, 0, FP8, pool=4)
    launch_mla(4, 16, 0, BF16, pool=4)
    launch_kda(4)
    launch_mhc(4)
    launch_mhc(1024)
    gemm.linear_plain(empty(64, 6144), empty(160, 6144))
    batched_gemm.batched_gemm(empty(16, 4, 256), empty(16, 256, 576), empty(16, 4, 576))
    batched_gemm.batched_gemm(empty(16, 4, 512), empty(16, 256, 512).mT, empty(16, 4, 256))
    gemm.linear_float32(empty(4, 5120), empty(160, 5120))
    gemm.swiglu(Activations(empty(4, 4096)), weight("plain", 1024, 4096), BF16, limit=10.0)
    for form in ("plain", "channel", "block"):
        for exponent in range(15):
            launch_gemms(form, 2**exponent)
    widest = weight("plain", 9, 4096, 4096), weight("plain", 9, 4096, 2048)
    experts.routed_experts(Activations(empty(1, 4096)), empty(1, 9, dtype=I32), empty(1, 9, dtype=F32), *widest, BF16)
    for routing in (Routing(8), Routing(8, "softmax", renormalise=False, num_groups=8, kept_groups=4)):
        top_k.grouped_top_k(empty(4, 160, dtype=F32), empty(160, dtype=F32), routing)
    ids, cache = empty(4, dtype=I32), empty(9, 64, 2, 2, 128)
    rope.rope_and_store(
        empty(4, 3584), Heads(24, 2, 128), empty(2, 128), 1e-5, empty(9, 64, dtype=F32), ids, ids, cache
    )
    for tokens, kv_dtype in product((1, 2, 4, 8), (BF16, FP8)):
        metadata = AttentionMetadata(*[empty(tokens, dtype=I32)] * 3, empty(9, 99, dtype=I32))
        gqa_decode.gqa_decode(empty(tokens, 24, 128), cache.to(kv_dtype), metadata, tokens)
    counts, paged = np.array([1, 3]), attention.PagedAttention(Heads(24, 2, 128), BF16, BF16, cache.device)
    paged.plan(HostAttentionMetadata(counts, counts, np.zeros((2, 1)), 64, counts))
    paged(empty(4, 24, 128), cache, metadata)
    for ranks, group in ((2, None), (4, 128), (8, 6144)):
        blocks = [empty(AllReduceBuffers.size_bytes(4, ranks, empty(6144)), dtype=torch.uint8)] * ranks
        buffers = AllReduceBuffers.within(blocks, 1, 4, empty(6144))
        custom_all_reduce.all_reduce_add_rms_norm(empty(4, 6144), empty(4, 6144), empty(6144), 1e-5, group, buffers)
    custom_all_reduce.one_shot_all_reduce(empty(4, 6144), buffers)
    process_logits.process_logits(
        empty(4, 151552, dtype=F32), empty(2, 3, dtype=I32), empty(2, dtype=F32), empty(3, 4736, dtype=I32)
    )
    sample.sample(empty(4, 151552, dtype=F32), ids, ids, SamplingTable(empty(4, 3, dtype=F32), empty(4, 3, dtype=I32)))


def main(capability):
    gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(gpu)
    devices.architecture = lambda _: ARCHITECTURES[capability]._replace(tuned_kernels=frozenset())
    compiled = {}

    def compile_only(launcher, grid, tensors, constants, integers=(), warps=4, stages=3):
        arguments = (*tensors, *integers, *constants)
        kernel = launcher.kernel.run(*arguments, grid=grid, warmup=True, **compile_options(warps, stages))
        assert kernel.metadata.enable_fp_fusion
        if kernel.hash not in compiled:
            listing = disassemble(kernel.asm["cubin"]) if capability == 90 and kernel.name != "_gemm" else ""
            compiled[kernel.hash] = (kernel.name, kernel.metadata.shared, undefined_descriptor_words(listing))

    Launcher.__call__ = compile_only
    launch_all()
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
