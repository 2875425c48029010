"""Calls every GPU operation at real models' shapes, on meta tensors.

The real launchers run, so a test that replaces the launch itself sees the variants that a GPU would compile. On an
architecture without FP8, they get the operands that it would serve with.
"""

from itertools import product

import numpy as np
import torch

from glm_ray.kernels.interface import (
    FP8,
    Activations,
    AttentionMetadata,
    AttentionPart,
    ExpandedKeys,
    Heads,
    HeldKeys,
    HostAttentionMetadata,
    IndexKeyWeights,
    KdaWeights,
    KeyLists,
    MhcWeights,
    MlaCache,
    Routing,
    Runs,
    SamplingTable,
    Selection,
    Weight,
)
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.triton import backend
from glm_ray.kernels.triton.quantise import widen_pages

BF16, F32, I32 = torch.bfloat16, torch.float32, torch.int32
PACKED = {
    "nvfp4": ("e2m1", 16, FP8),
    "mxfp4": ("e2m1", 32, torch.uint8),
    "int4": ("int4", 128, torch.float16),
    "int4_zeros": ("int4", 32, BF16),
    "int8": ("int8", None, BF16),
}


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def has_fp8():
    return devices.architecture(torch.device("meta")).has_fp8


def fp8_group(columns):
    return columns if has_fp8() else None


def weight(form, *shape):
    *count, rows, columns = shape
    if form == "plain":
        return Weight(empty(*shape))
    if form in PACKED:
        code, group_size, scale_dtype = PACKED[form]
        values = empty(*count, rows, columns if code == "int8" else columns // 2, dtype=torch.uint8)
        scale = empty(*count, columns // (group_size or columns), rows, dtype=scale_dtype)
        zeros = scale.to(torch.uint8) if form == "int4_zeros" else None
        outer_scale = empty(*count, 2, dtype=F32) if form == "nvfp4" else None
        return Weight(values, scale, code=code, zeros=zeros, outer_scale=outer_scale)
    block = (1, columns) if form == "channel" else (128, 128)
    scale = empty(*count, rows // block[0], columns // block[1], dtype=F32)
    return Weight(empty(*shape, dtype=FP8), scale, fp8_group(block[1]))


def launch_gemms(form, tokens, num_experts=160, top_k=8):
    """The kernels that choose a variant by the number of tokens, and the norm that feeds them."""
    dense = weight(form, 6144, 5120)
    gate_up, down = weight(form, num_experts, 768, 5120), weight(form, num_experts, 5120, 384)
    plain, x = backend.add_rms_norm(empty(tokens, 5120), empty(tokens, 5120), empty(5120), 1e-5, dense.input_group)
    backend.linear(x, dense, BF16, empty(6144))
    backend.swiglu(x, dense, BF16)
    backend.routed_experts(
        x, empty(tokens, top_k, dtype=I32), empty(tokens, top_k, dtype=F32), gate_up, down, BF16, plain
    )


def launch_mla(tokens, heads, rope, kv_dtype, pool):
    """With no `pool` attention is dense."""
    metadata = AttentionMetadata(*[empty(tokens, dtype=I32)] * 3, empty(9, 99, dtype=I32))
    cache = MlaCache(empty(9, 64, 512, dtype=kv_dtype), empty(9, 64, rope) if rope else None)
    cos_sin, chosen = empty(tokens, rope, dtype=F32) if rope else None, None
    projected = empty(tokens, 2688)
    backend.store_mla_cache(projected, empty(2048), 1e-5, fp8_group(128), cos_sin, metadata.slot_mapping, cache)
    if rope:
        backend.rotate_ends(empty(tokens, heads, 256), cos_sin)
    if pool:
        chosen = Selection(empty(tokens, 2048 // pool, dtype=I32), pool)
        keys = empty(9, 64 // pool, 128, dtype=FP8 if has_fp8() else BF16)
        pool_bias, window = (empty(pool, 128, dtype=F32), empty(9, pool - 1, 288)) if pool > 1 else (None, None)
        weights, scores = IndexKeyWeights(empty(2, 128, dtype=F32), 1e-6, pool_bias), empty(tokens, 4096, dtype=F32)
        backend.store_index_keys(empty(tokens, 288), weights, cos_sin, metadata, keys, window)
        queries = backend.index_queries(empty(tokens, 32, 128), empty(tokens, 288), cos_sin, keys.dtype)
        for one_sequence in (False, True):
            backend.index_scores(*queries, keys, metadata, chosen, 0, scores, one_sequence)
        backend.select_best(scores, metadata, chosen, 0, 64)
    q = empty(heads, tokens, 512 + rope)
    backend.absorb_queries(empty(tokens, heads, 256), cos_sin, empty(heads, 512, 256 - rope), q)
    backend.mla_attention(q, cache, metadata, chosen, 1 / 16, empty(heads, 256, 512))


def launch_divided(tokens, ranks, heads, rope, kv_dtype, pool):
    """With no `pool` attention is dense."""
    metadata = AttentionMetadata(*[empty(tokens, dtype=I32)] * 3, empty(9, 99, dtype=I32))
    cache = MlaCache(empty(9, 64 // ranks, 512, dtype=kv_dtype), empty(9, 64 // ranks, rope) if rope else None)
    keys = KeyLists(metadata.positions)
    for page_indices in (None, empty(9, dtype=I32)) if pool else ():
        selection = Selection(empty(tokens, 2048 // pool, dtype=I32), pool)
        keys = backend.list_keys(metadata, selection, 0, tokens, HeldKeys(64, ranks, range(1), 9, page_indices))
    backend.partial_attention(empty(ranks, tokens, heads, 512 + rope), cache, metadata, keys, 1 / 16)


def launch_kda(tokens):
    weights = KdaWeights(empty(4, 6144, dtype=F32), empty(2048, dtype=F32), empty(16, dtype=F32), -5.0)
    qkv, out, window, slots = empty(tokens, 6144), empty(tokens, 2048), empty(9, 3, 6144), empty(tokens, dtype=I32)
    operands = (qkv, out, empty(tokens, 16), weights, empty(9, 16, 128, 128, dtype=F32), window)
    runs = Runs(0, *[empty(tokens, 4, dtype=I32)] * 3)
    backend.kda_decode(*operands, slots, out)
    backend.kda_chunks(*operands, runs, out)
    backend.slide_windows(qkv, window, slots, runs)
    backend.kda_verify(*operands, slots, tokens, out, None)
    backend.kda_verify(*operands, slots, tokens, None, slots[:1])
    backend.keep_windows(qkv, window, slots, slots[:1])
    backend.gated_norm(out, out, empty(128), 1e-5)


def launch_mhc(tokens):
    connection = MhcWeights(empty(24, 16384), empty(24, dtype=F32), empty(24, dtype=F32), 1e-6, 20)
    update, gates = empty(tokens, 4096), empty(tokens, 20, dtype=F32)
    backend.mhc_mix(empty(tokens, 4, 4096), update, gates, connection, empty(4096), 1e-5, fp8_group(128))


def launch_vision(patches, ranks):
    qkv = empty(patches, 3, 16 // ranks, 64)
    q, k = backend.norm_and_rotate_heads(qkv, empty(2, 64), 1e-5, empty(patches, 64, dtype=F32)).unbind(1)
    backend.image_attention(q, k, qkv[:, 2])
    for neurons in (4096, 10240):
        backend.clamped_swiglu(empty(patches, 2 * neurons // ranks), 10.0)


def launch_all():
    """`make test` compiles only each kernel's first variant, so the one that serving needs most comes first."""
    narrowest = FP8 if has_fp8() else BF16
    launch_mla(4, 16, 64, BF16, pool=1)
    launch_mla(4, 20, 64, BF16, pool=None)
    launch_mla(4, 20, 64, narrowest, pool=None)
    launch_mla(4, 16, 0, narrowest, pool=4)
    launch_mla(4, 16, 0, BF16, pool=4)
    launch_divided(4, 8, 8, 64, narrowest, pool=1)
    launch_divided(4, 8, 8, 64, BF16, pool=1)
    launch_divided(4, 2, 16, 0, BF16, pool=4)
    launch_divided(4, 4, 5, 64, BF16, pool=None)
    launch_kda(4)
    launch_mhc(4)
    launch_mhc(1024)
    for ranks in (4, 1, 2, 8):
        launch_vision(32000, ranks)
    launch_gemms("block", 16384)
    launch_gemms("block", 1)
    backend.linear_plain(empty(64, 6144), empty(160, 6144))
    backend.batched_gemm(empty(16, 4, 256), empty(16, 256, 576), empty(16, 4, 576))
    backend.batched_gemm(empty(16, 4, 512), empty(16, 256, 512).mT, empty(16, 4, 256))
    backend.linear_float32(empty(4, 5120), empty(160, 5120))
    backend.swiglu(Activations(empty(4, 4096)), weight("plain", 1024, 4096), BF16, limit=10.0)
    for form in ("plain", "channel", "block", *PACKED):
        for exponent in range(15):
            launch_gemms(form, 2**exponent)
    widest = weight("plain", 9, 4096, 4096), weight("plain", 9, 4096, 2048)
    backend.routed_experts(Activations(empty(1, 4096)), empty(1, 9, dtype=I32), empty(1, 9, dtype=F32), *widest, BF16)
    for routing in (Routing(8), Routing(8, "softmax", renormalise=False, num_groups=8, kept_groups=4)):
        backend.grouped_top_k(empty(4, 160, dtype=F32), empty(160, dtype=F32), routing)
    ids, cache = empty(4, dtype=I32), empty(9, 64, 2, 2, 128)
    backend.rope_and_store(
        empty(4, 3584), Heads(24, 2, 128), empty(2, 128), 1e-5, empty(9, 64, dtype=F32), ids, ids, cache
    )
    for tokens, kv_dtype in product((1, 2, 4, 8), (BF16, narrowest)):
        metadata = AttentionMetadata(*[empty(tokens, dtype=I32)] * 3, empty(9, 99, dtype=I32))
        backend.gqa_decode(empty(tokens, 24, 128), cache.to(kv_dtype), metadata, tokens)
    counts, paged = np.array([1, 3]), backend.PagedAttention(Heads(24, 2, 128), BF16, BF16, cache.device)
    paged.plan(HostAttentionMetadata(counts, counts, np.zeros((2, 1)), 64, counts))
    paged(empty(4, 24, 128), cache, metadata)
    if has_fp8():
        widen_pages(cache.to(FP8), ids, cache)
    context = ExpandedKeys(empty(9, 20, 256), empty(9, 64), empty(9, 20, 256))
    earlier = AttentionPart(empty(4, 20, 256), empty(4, 20, dtype=F32))
    backend.expanded_attention(empty(4, 20, 256), context, False, earlier)
    backend.process_logits(
        empty(4, 151552, dtype=F32), empty(2, 3, dtype=I32), empty(2, dtype=F32), empty(3, 4736, dtype=I32)
    )
    backend.sample(empty(4, 151552, dtype=F32), ids, ids, SamplingTable(empty(4, 3, dtype=F32), empty(4, 3, dtype=I32)))
