"""mHC's four residual streams [tokens, 4, hidden], from one sublayer's output to the next one's normed input.

The gates depend on all of a token's updated streams, so those are read twice. The first kernel updates a tile of some
tokens by a span of columns. While the tile is in cache, it works out that span's part of the gates' logits and of the
sum of squares.

The second kernel takes one token per program, to weigh the streams, normalise and quantise. Its last programs instead
balance the mixing matrices of 16 tokens each: only the next call needs those, and Sinkhorn's rounds are a long chain
that would hold up every token. Without `streams` it has only those programs, and sm90/mhc_mix.cu has done the rest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import Activations, MhcWeights
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_wait
from glm_ray.kernels.sm90 import mhc as sm90
from glm_ray.kernels.triton.norm import NormOutputs, store_normed

# For each token and span, `parts` has the logits for reading (4), writing (4) and mixing (16), and the sum of squares.
_WRITE, _MIX, _SQUARES, _PART = (tl.constexpr(column) for column in (4, 8, 24, 32))
_GATES = tl.constexpr(20)
_UPDATE_TILE_TOKENS = 16
_MIN_SPAN_COLUMNS = 128
_MAX_SPANS = 32  # with more, Triton 3.6 never finishes compiling their sum
_BALANCED_TOKENS = 16


@Launcher
@triton.jit(do_not_specialize=["num_tokens"])
def _mhc_update(
    streams: tl.tensor,
    update: tl.tensor,
    gates: tl.tensor,
    projection: tl.tensor,
    parts: tl.tensor,
    num_tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    pdl_wait()
    SPANS: tl.constexpr = (HIDDEN + SPAN - 1) // SPAN
    span = tl.program_id(0) % SPANS
    tokens = (tl.program_id(0).to(tl.int64) // SPANS * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None]
    columns, logits = span * SPAN + tl.arange(0, SPAN), tl.arange(0, _PART)[None, :]
    inside = (tokens < num_tokens) & (columns < HIDDEN)[None, :]
    streams += tokens * (4 * HIDDEN) + columns[None, :]
    if update is not None:
        output, old = tl.load(update + tokens * HIDDEN + columns[None, :], inside).to(tl.float32), ()
        for source in tl.static_range(4):
            old += (tl.load(streams + source * HIDDEN, inside).to(tl.float32),)
        for target in tl.static_range(4):
            gate = gates + tl.minimum(tokens, num_tokens - 1) * _GATES + target
            new = tl.load(gate) * output
            for source in tl.static_range(4):
                # In a * b + c * d the compiler may round either product, and chooses by the token's row in the tile.
                new = tl.fma(tl.load(gate + 4 + 4 * source), old[source], new)
            tl.store(streams + target * HIDDEN, new, inside)
        # If the dots took these values directly, the compiler would repeat the work above in each warp's layout.
        tl.debug_barrier()

    total, squares = tl.zeros((TILE_TOKENS, _PART), tl.float32), tl.zeros((TILE_TOKENS, 1), tl.float32)
    for stream in tl.static_range(4):
        x = tl.load(streams + stream * HIDDEN, inside, 0.0)
        squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1, keep_dims=True)
        weights = projection + (logits * 4 + stream) * HIDDEN + columns[:, None]
        total = tl.dot(x, tl.load(weights, (logits < _SQUARES) & (columns < HIDDEN)[:, None], 0.0), total)
    total = tl.where(logits == _SQUARES, squares, total)
    tl.store(parts + (tokens * SPANS + span) * _PART + logits, total, tokens < num_tokens)


@triton.jit
def _logits(
    parts: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    tokens: tl.tensor,
    which: tl.tensor,
    EPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPANS: tl.constexpr,
    TILE_SPANS: tl.constexpr,
) -> tl.tensor:
    """Adds up the spans' parts of the logits `which`, to [tokens, which]."""
    spans = tl.arange(0, TILE_SPANS)[None, :, None]
    parts += (tokens[:, None, None] * SPANS + spans) * _PART
    squares = tl.sum(tl.load(parts + _SQUARES, spans < SPANS, 0.0), 1)
    total = tl.sum(tl.load(parts + which[None, None, :], spans < SPANS, 0.0), 1)
    return (
        total * tl.rsqrt(squares / (4 * HIDDEN) + EPS) * tl.load(scale + which)[None, :]
        + tl.load(base + which)[None, :]
    )


@Launcher
@triton.jit(do_not_specialize=["num_tokens"])
def _mhc_read(
    parts: tl.tensor,
    streams: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    num_tokens: tl.tensor,
    GATE_EPS: tl.constexpr,
    ROUNDS: tl.constexpr,
    SPANS: tl.constexpr,
    TILE_SPANS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    EPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    token, four, sixteen = tl.program_id(0).to(tl.int64), tl.arange(0, 4), tl.arange(0, 16)
    if streams is not None:
        if token < num_tokens:
            weights = tl.load(weight + tl.arange(0, TILE), tl.arange(0, TILE) < HIDDEN, 0.0)
            columns = tl.arange(0, TILE)[None, :]
            residual = tl.load(streams + (token * 4 + four[:, None]) * HIDDEN + columns, columns < HIDDEN, 0.0)
            read = _logits(parts, scale, base, token + tl.arange(0, 1), four, EPS, HIDDEN, SPANS, TILE_SPANS)
            x = tl.sum(residual.to(tl.float32) * tl.reshape(tl.sigmoid(read) + GATE_EPS, (4, 1)), 0).to(residual.dtype)
            store_normed(x, token, weights, normed, values, scales, EPS, HIDDEN, NUM_GROUPS, TILE_GROUPS)
            return
        token -= num_tokens
    tokens = tl.minimum(token * TILE_TOKENS + tl.arange(0, TILE_TOKENS), num_tokens - 1)
    write = _logits(parts, scale, base, tokens, four + _WRITE, EPS, HIDDEN, SPANS, TILE_SPANS)
    tl.store(gates + tokens[:, None] * _GATES + four[None, :], 2 * tl.sigmoid(write))
    mix = _logits(parts, scale, base, tokens, sixteen + _MIX, EPS, HIDDEN, SPANS, TILE_SPANS)
    mix = tl.reshape(mix, (TILE_TOKENS, 4, 4))
    mix = tl.exp(mix - tl.max(mix, 2, keep_dims=True))
    mix = mix / tl.sum(mix, 2, keep_dims=True) + GATE_EPS
    mix /= tl.sum(mix, 1, keep_dims=True) + GATE_EPS
    for _ in range(ROUNDS - 1):
        mix /= tl.sum(mix, 2, keep_dims=True) + GATE_EPS
        mix /= tl.sum(mix, 1, keep_dims=True) + GATE_EPS
    tl.store(gates + tokens[:, None] * _GATES + 4 + sixteen[None, :], tl.reshape(mix, (TILE_TOKENS, 16)))


def mhc_mix(
    streams: Tensor,
    update: Tensor | None,
    gates: Tensor | None,
    connection: MhcWeights,
    weight: Tensor,
    eps: float,
    group: int | None,
) -> tuple[Tensor, Activations, Tensor]:
    tokens, _, hidden = streams.shape
    is_one_pass = sm90.suits(streams, group)
    span = hidden if is_one_pass else max(_MIN_SPAN_COLUMNS, next_power_of_2(hidden) // _MAX_SPANS)
    spans, out = cdiv(hidden, span), NormOutputs(tokens, weight, eps, group)
    parts = streams.new_empty((tokens, spans, _PART.value), dtype=torch.float32)
    new_gates = parts.new_empty((tokens, _GATES.value))
    read_programs = cdiv(tokens, _BALANCED_TOKENS)
    if is_one_pass:
        sm90.mix(streams, update, gates, connection, parts, out.tensors, eps)
    else:
        _mhc_update(
            (cdiv(tokens, _UPDATE_TILE_TOKENS) * spans, 1),
            (streams, update, gates, connection.projection, parts),
            (hidden, _UPDATE_TILE_TOKENS, span),
            (tokens,),
            stages=1,
        )
        read_programs += tokens
    _mhc_read(
        (read_programs, 1),
        (parts, None if is_one_pass else streams, connection.scale, connection.base, new_gates, *out.tensors),
        (connection.eps, connection.rounds, spans, next_power_of_2(spans), _BALANCED_TOKENS, *out.constants),
        (tokens,),
        out.warps,
    )
    return *out.result, new_gates
