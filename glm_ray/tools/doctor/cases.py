"""A use of every GPU operation. Each case takes a backend, and yields what the operation made or changed.

Widths are those of real models where a kernel is compiled for them. A GPU without FP8 gets the 16-bit forms that it
would serve with.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glm_ray.kernels import reference
from glm_ray.kernels.interface import (
    FP8,
    PARTIAL_TAIL,
    ExpandedKeys,
    Heads,
    HeldKeys,
    IndexKeyWeights,
    KdaWeights,
    KernelBackend,
    KeyLists,
    MhcWeights,
    MlaCache,
    Routing,
    SamplingTable,
    Selection,
)
from glm_ray.kernels.reference.partial_attention import log_sums_of
from glm_ray.kernels.reference.quantise import dequantise
from glm_ray.kernels.runtime import devices
from glm_ray.models.layers.recurrent import plan_runs
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, ON_GPU, PACKED_FORMS, RandomStep, normal, random_weight

F32, I32 = torch.float32, torch.int32
_TOKEN_COUNTS = (3, 40, 130, 2100) if ON_GPU else (3,)  # for several sizes of tile
_MIXED = [(1, 9), (1, 200), (2, 33), (37, 85)]

Results = Iterator[Tensor | tuple[Tensor, float]]  # one that was rounded to FP8 brings its own tolerance
Use = Callable[[KernelBackend], Results]


class Case(NamedTuple):
    use: Use
    tolerance: float  # of the relative error of each row of a result
    needs_a_gpu: bool


CASES: dict[str, Case] = {}


def _case(tolerance: float, needs_a_gpu: bool = False, name: str | None = None) -> Callable[[Use], None]:
    def add(use: Use) -> None:
        CASES[name or use.__name__.removeprefix("_")] = Case(use, tolerance, needs_a_gpu)

    return add


def _has_fp8() -> bool:
    """Not a constant, since this module is imported before a GPU has been chosen."""
    return devices.architecture(DEVICE).has_fp8


def _forms() -> list[str]:
    fp8_forms = ("channel", "block") if _has_fp8() else ("channel_16", "block_16")
    return ["plain", *fp8_forms, *(PACKED_FORMS if ON_GPU else ["nvfp4"])]


def _group() -> int | None:
    return 128 if _has_fp8() else None


def _narrowest() -> torch.dtype:
    """The dtype of the indexer's keys, and of the smallest KV cache."""
    return FP8 if _has_fp8() else DTYPE


def _written(cache: Tensor) -> Tensor:
    return cache.float().flatten(0, 1).nan_to_num(1)


def _integers(values: list[Any]) -> Tensor:
    return torch.tensor(values, dtype=I32, device=DEVICE)


@_case(0.03)
def _quantise(ops: KernelBackend) -> Results:
    yield dequantise(*ops.quantise(normal(5, 384), _group()))


@_case(4e-3)
def _add_rms_norm(ops: KernelBackend) -> Results:
    residual = normal(5, 4096)
    plain, quantised = ops.add_rms_norm(residual, normal(5, 4096), normal(4096), 0.1, _group())
    yield from (residual, plain, (dequantise(*quantised), 0.03))


@_case(8e-3)
def _linear(ops: KernelBackend) -> Results:
    for weight in (random_weight(form, 256, 384) for form in _forms()):
        for tokens in _TOKEN_COUNTS:
            yield ops.linear(reference.quantise(normal(tokens, 384), weight.input_group), weight, DTYPE, normal(256))


@_case(1.6e-2)
def _swiglu(ops: KernelBackend) -> Results:
    for weight in (random_weight(form, 512, 256) for form in _forms()):
        for tokens in _TOKEN_COUNTS:
            yield ops.swiglu(reference.quantise(normal(tokens, 256), weight.input_group), weight, DTYPE)


@_case(8e-3)
def _linear_plain(ops: KernelBackend) -> Results:
    yield ops.linear_plain(normal(9, 1024), normal(160, 1024))


@_case(8e-3)
def _batched_gemm(ops: KernelBackend) -> Results:
    ops.batched_gemm(normal(3, 5, 256), normal(3, 256, 128), out := normal(3, 5, 128))
    yield out.flatten(0, 1)


@_case(1e-4, needs_a_gpu=True)
def _linear_float32(ops: KernelBackend) -> Results:
    yield ops.linear_float32(normal(9, 5120), normal(160, 5120))


@_case(1e-4)
def _grouped_top_k(ops: KernelBackend) -> Results:
    routing = Routing(8, factor=2.5, adds_shared=True)
    yield from ops.grouped_top_k(normal(9, 160, dtype=F32), normal(160, dtype=F32) / 10, routing)


@_case(1e-2)
def _routed_experts(ops: KernelBackend) -> Results:
    token_counts = (1, 20, 300) if ON_GPU else (20,)
    for form in _forms():
        gate_up, down = random_weight(form, 24, 256, 256), random_weight(form, 24, 256, 128)
        for tokens in token_counts:
            x = reference.quantise(normal(tokens, 256), gate_up.input_group)
            chosen = normal(tokens, 24, dtype=F32).topk(2)
            shared = normal(tokens, 256) * 0.3
            output = ops.routed_experts(x, chosen.indices.int(), chosen.values.sigmoid(), gate_up, down, DTYPE, shared)
            yield (output, 0.04) if down.input_group else output


@_case(4e-3)
def _rope_and_store(ops: KernelBackend) -> Results:
    step, heads, angles = RandomStep([(7, 30)]), Heads(24, 2, 128), normal(30, 32, dtype=F32)
    cache, table = normal(step.num_pages, 16, 2, 2, 128), torch.cat([angles.cos(), angles.sin()], 1)
    positions, slot_mapping = step.metadata.positions, step.metadata.slot_mapping
    yield ops.rope_and_store(normal(7, 28 * 128), heads, normal(2, 128), 0.1, table, positions, slot_mapping, cache)
    yield _written(cache)


@_case(1e-2, needs_a_gpu=True, name="PagedAttention")
def _paged_attention(ops: KernelBackend) -> Results:
    step, heads = RandomStep([(1, 63), (1, 65), (2, 129), (130, 700)], 64), Heads(24, 2, 128)
    attention = ops.PagedAttention(heads, DTYPE, DTYPE, DEVICE)
    attention.plan(step.host_metadata)
    yield attention(normal(step.num_tokens, 24, 128) * 2, normal(step.num_pages, 64, 2, 2, 128), step.metadata)


@_case(1e-2)
def _gqa_decode(ops: KernelBackend) -> Results:
    for tokens_per_seq, kv_dtype in ((1, DTYPE), (4, DTYPE), (2, _narrowest())):
        step = RandomStep([(tokens_per_seq, 66), (tokens_per_seq, 200)], 64)
        cache = step.paged(512, kv_dtype).unflatten(2, (2, 2, 128))
        yield ops.gqa_decode(normal(step.num_tokens, 24, 128) * 2, cache, step.metadata, tokens_per_seq).flatten(0, 1)


@_case(1e-2, needs_a_gpu=True)
def _expanded_attention(ops: KernelBackend) -> Results:
    context = ExpandedKeys(normal(900, 20, 256), normal(900, 64), normal(900, 20, 256))
    yield from ops.expanded_attention(normal(128, 20, 256) * 2, context, True)


@_case(8e-3)
def _store_mla_cache(ops: KernelBackend) -> Results:
    step = RandomStep([(5, 25)])
    latents, rope_keys = step.paged(512), step.paged(64)
    arguments = normal(5, 2688), normal(2048), 0.1, _group(), step.cos_sin(64), step.metadata.slot_mapping
    plain, quantised = ops.store_mla_cache(*arguments, MlaCache(latents, rope_keys))
    yield from (plain, (dequantise(*quantised), 0.04), _written(latents), _written(rope_keys))


@_case(2e-3)
def _rotate_ends(ops: KernelBackend) -> Results:
    q = normal(3, 20, 256)
    ops.rotate_ends(q, RandomStep([(3, 3)]).cos_sin(64))
    yield q


@_case(8e-3)
def _absorb_queries(ops: KernelBackend) -> Results:
    for tokens in _TOKEN_COUNTS:
        out, cos_sin = normal(4, tokens, 576), RandomStep([(tokens, tokens)]).cos_sin(64)
        ops.absorb_queries(normal(tokens, 4, 256), cos_sin, normal(4, 512, 192) / 16, out)
        yield out.flatten(0, 1)


@_case(1e-2)
def _mla_attention(ops: KernelBackend) -> Results:
    few, many = (
        RandomStep([(1, 300), (3, 38)], 64),
        RandomStep([(200, 300)], 64),
    )  # only few tokens have their keys split
    kinds = [(few, 20, 64, DTYPE, None), (few, 16, 64, DTYPE, 1), (few, 16, 0, _narrowest(), 4)]
    if ON_GPU:
        kinds += [(many, 16, 64, DTYPE, 1), (many, 16, 0, DTYPE, 4)]
    for step, heads, rope, kv_dtype, pool in kinds:
        cache, selection = MlaCache(step.paged(512, kv_dtype), step.paged(rope) if rope else None), None
        if pool:
            selection = Selection(torch.zeros(step.num_tokens, 128 // pool, dtype=I32, device=DEVICE), pool)
            reference.select_best(normal(step.num_tokens, 300 // pool, dtype=F32), step.metadata, selection, 0, 64)
        q = normal(heads, step.num_tokens, 512 + rope)
        yield ops.mla_attention(q, cache, step.metadata, selection, 2 * 512**-0.5).flatten(0, 1)
        if ON_GPU:
            to_values = normal(heads, 128, 512) / 16
            yield ops.mla_attention(q, cache, step.metadata, selection, 2 * 512**-0.5, to_values).flatten(0, 1)


@_case(0)
def _list_keys(ops: KernelBackend) -> Results:
    step = RandomStep([(1, 3), (3, 300)], 64)
    selection = Selection(torch.zeros(4, 32, dtype=I32, device=DEVICE), 4)
    reference.select_best(normal(4, 75, dtype=F32), step.metadata, selection, 0, 64)
    counts, slot_mapping = ops.list_keys(step.metadata, selection, 0, 4, HeldKeys(64, 8, range(1, 2)))
    assert slot_mapping is not None
    yield from (counts[:, None], slot_mapping * (torch.arange(selection.max_keys, device=DEVICE) < counts[:, None]))


@_case(1e-2)
def _partial_attention(ops: KernelBackend) -> Results:
    step = RandomStep([(3, 80)], 8)
    listed = KeyLists(_integers([70, 0, 1]), step.metadata.slot_mapping[torch.arange(3 * 70) % 3].view(3, 70))
    kinds = [(64, DTYPE, listed)]
    if ON_GPU:
        kinds += [(0, _narrowest(), listed), (64, _narrowest(), KeyLists(listed.counts))]
    for rope, kv_dtype, keys in kinds:
        cache = MlaCache(step.paged(512, kv_dtype), step.paged(rope) if rope else None)
        partials = ops.partial_attention(normal(8, 3, 8 if ON_GPU else 2, 512 + rope), cache, step.metadata, keys, 0.1)
        yield from (partials[..., :512].flatten(0, 2), log_sums_of(partials).exp2().flatten(1))


@_case(5e-3)
def _merge_partials(ops: KernelBackend) -> Results:
    partials, out = normal(8, 5, 512 + PARTIAL_TAIL), normal(5, 512 + PARTIAL_TAIL)
    log_sums_of(partials)[:] = 3 * normal(8, 5, dtype=F32)
    ops.merge_partials(partials, out)
    yield from (out[:, :512], log_sums_of(out)[None])


@_case(0.08)
def _store_index_keys(ops: KernelBackend) -> Results:
    step = RandomStep([(1, 4), (3, 13), (9, 34)])
    keys = step.paged(128, _narrowest(), 4)
    weights = IndexKeyWeights(normal(2, 128, dtype=F32), 0.1, normal(4, 128, dtype=F32))
    ops.store_index_keys(normal(step.num_tokens, 288) + 1, weights, None, step.metadata, keys, step.blocks(3, 288))
    yield _written(keys)


@_case(0.01)
def _index_queries(ops: KernelBackend) -> Results:
    yield from ops.index_queries(normal(3, 32, 128), normal(3, 160), RandomStep([(3, 3)]).cos_sin(64), _narrowest())


@_case(2e-3)
def _index_scores(ops: KernelBackend) -> Results:
    for sequences in ([(1, 320), (1, 400)], [(11, 331)]):
        step = RandomStep(sequences, 64)
        selection = Selection(torch.zeros(step.num_tokens, 16, dtype=I32, device=DEVICE), 1)
        q, weights = normal(step.num_tokens, 32, 128).to(_narrowest()), normal(step.num_tokens, 32, dtype=F32)
        scores = torch.zeros(step.num_tokens, 416, device=DEVICE)
        keys = step.paged(128, q.dtype)
        ops.index_scores(q, weights, keys, step.metadata, selection, 0, scores, len(sequences) == 1)
        yield scores[:, :320]  # which every token sees


@_case(0)
def _select_best(ops: KernelBackend) -> Results:
    step = RandomStep([(2, 4100), (2, 2500)])
    selection = Selection(torch.zeros(step.num_tokens, 2048, dtype=I32, device=DEVICE), 1)
    scores = normal(step.num_tokens, 4112, dtype=F32)
    scores[0] = 1  # ties take a path of their own
    ops.select_best(scores, step.metadata, selection, 0, step.page_size)
    yield selection.slot_mapping


def _kda(operation: Any, step: RandomStep, layout: Any) -> Results:
    weights = KdaWeights(
        normal(4, 768, dtype=F32) / 2, 3 * normal(256, dtype=F32) - 4, normal(2, dtype=F32).mul(0.3).exp(), -5.0
    )
    inputs = normal(step.num_tokens, 768), normal(step.num_tokens, 256), normal(step.num_tokens, 2).sigmoid()
    matrices, out = step.blocks(2, 128, 128, dtype=F32) / 8, torch.ones_like(inputs[1])
    operation(*inputs, weights, matrices, step.blocks(3, 768), layout, out)
    yield from (out, matrices.flatten(0, 1))


@_case(4e-3)
def _kda_decode(ops: KernelBackend) -> Results:
    step = RandomStep([(1, 5)] * 3)
    return _kda(ops.kda_decode, step, step.metadata.slots)


@_case(3e-2)
def _kda_chunks(ops: KernelBackend) -> Results:
    step = RandomStep(_MIXED, saves=[(3, 80)])
    return _kda(ops.kda_chunks, step, plan_runs(step.host_metadata, DEVICE))


@_case(4e-3)
def _kda_verify(ops: KernelBackend) -> Results:
    def verify_and_keep_one(*operands: Any) -> None:
        *inputs, out = operands
        verify: Callable[..., None] = ops.kda_verify
        verify(*inputs, 2, out, None)
        verify(*inputs, 2, None, _integers([1]))

    step = RandomStep([(2, 5)])
    return _kda(verify_and_keep_one, step, step.metadata.slots)


@_case(0)
def _keep_windows(ops: KernelBackend) -> Results:
    step = RandomStep([(4, 9)] * 3)
    windows = step.blocks(3, 600)
    ops.keep_windows(normal(step.num_tokens, 600), windows, step.metadata.slots, _integers([1, 4, 2]))
    yield windows


@_case(0)
def _slide_windows(ops: KernelBackend) -> Results:
    step = RandomStep(_MIXED, saves=[(3, 80)])
    windows = step.blocks(3, 600)
    ops.slide_windows(normal(step.num_tokens, 600), windows, step.metadata.slots, plan_runs(step.host_metadata, DEVICE))
    yield windows


@_case(4e-3)
def _gated_norm(ops: KernelBackend) -> Results:
    yield ops.gated_norm(normal(7, 2048), normal(7, 2048), normal(128), 0.1)


@_case(1e-2)
def _mhc_mix(ops: KernelBackend) -> Results:
    streams, update, gates = normal(3, 4, 4096), normal(3, 4096), normal(3, 20, dtype=F32)
    connection = MhcWeights(normal(24, 16384) / 64, normal(24, dtype=F32), normal(24, dtype=F32), 1e-3, 20)
    plain, quantised, new_gates = ops.mhc_mix(streams, update, gates, connection, normal(4096), 0.1, _group())
    yield from (streams, plain, (dequantise(*quantised), 0.04), new_gates)


@_case(4e-3)
def _norm_and_rotate_heads(ops: KernelBackend) -> Results:
    yield ops.norm_and_rotate_heads(normal(9, 3, 4, 64), normal(2, 64), 0.1, normal(9, 64, dtype=F32))


@_case(1e-2, needs_a_gpu=True)
def _image_attention(ops: KernelBackend) -> Results:
    for patches in (64, 1100):
        yield ops.image_attention(*normal(patches, 3, 4, 64).unbind(1))


@_case(4e-3)
def _clamped_swiglu(ops: KernelBackend) -> Results:
    yield ops.clamped_swiglu(8 * normal(5, 5120), 10.0)


@_case(0)
def _process_logits(ops: KernelBackend) -> Results:
    sets = torch.randint(-(2**31), 2**31, (3, 282), dtype=I32, device=DEVICE)
    penalties = torch.tensor([1.3, 0.5], device=DEVICE)
    choices = _integers([(3, 0, 1), (0, -1, 2)])
    yield ops.process_logits(normal(4, 9000, dtype=F32), choices, penalties, sets).clamp(min=-99)


@_case(1e-4)
def _sample(ops: KernelBackend) -> Results:
    floats = torch.tensor([(0, 1, 0), (1, 1, 0), (0.7, 0.5, 0), (3, 0.6, 0.01)], device=DEVICE)
    table, tokens = SamplingTable(floats, _integers([(0, 1, 2)] * 3 + [(40, 3, 4)])), _integers([0, 1, 2, 3])
    yield from (result[:, None] for result in ops.sample(normal(4, 9000, dtype=F32) * 2, tokens, tokens, table))
