"""The forward pass of a long chunk, with its exchanges hidden behind compute.

Each all-reduce is split into a reduce-scatter and an all-gather. Between the two a rank has the sums of only its share
of the tokens, and there it does all that every rank would otherwise repeat: the residual, which stays divided, the
norm, quantisation, routing and MLA's down projection. Only their results are gathered.

The chunk is cut into two halves, and one computes while the other exchanges. More parts would leave less of the
exchanges in the open, but each reads the experts' weights again, and fills their tiles less.

An exchange's kernels run beside the compute stream's, so the two must share no scratch. The GEMMs that draw tiles from
a counter are the experts', which stay on the compute stream, and packed ones of fewer tokens than a half has.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from glm_ray.distributed.exchanges import Exchange, ExchangeStream
from glm_ray.distributed.group import Group
from glm_ray.integers import cdiv, round_up
from glm_ray.models.interface import Batch
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.decoder_layer import DecoderLayer
from glm_ray.models.layers.halves import Gathered
from glm_ray.models.layers.linear import Normed
from glm_ray.models.layers.residual import Connection, Residual, ResidualKind

_Prepare = Callable[[Residual], Gathered]  # what a rank does for its share, between the two exchanges


class _Sublayer(Protocol):
    @property
    def input_group(self) -> int | None: ...

    def prepare_share(self, x: Normed) -> Gathered: ...


def _input_of(connection: Connection, sublayer: _Sublayer) -> _Prepare:
    return lambda residual: sublayer.prepare_share(connection.add_norm(residual, sublayer.input_group))


class _Half:
    """The ranks' shares must be equal, so it may end in a few tokens of padding, which attention never sees."""

    def __init__(self, tokens: slice, group: Group, exchanges: ExchangeStream, residual_kind: ResidualKind) -> None:
        self.tokens, self._num_tokens = tokens, tokens.stop - tokens.start
        self._padding = -self._num_tokens % group.size
        self._group, self._exchanges, self._residual_kind = group, exchanges, residual_kind
        self._residual: Residual | None = None  # of this rank's share
        self._exchange: Exchange[Gathered] | None = None

    def pad(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros((self._padding, *x.shape[1:]))]) if self._padding else x

    def send(self, partial_output: Tensor, prepare: _Prepare) -> None:
        self._exchange = self._exchanges.start(partial(self._scatter_and_gather, partial_output, prepare))

    def resume(self, activations: Sequence[Tensor], prepare: _Prepare) -> None:
        """In place of the first `send`, on a stage after the first. Every rank has all of the step's activations."""
        self._exchange = self._exchanges.start(partial(self._take_and_gather, activations, prepare))

    def receive_padded(self) -> Gathered:
        assert self._exchange is not None
        return self._exchange.wait()

    def receive(self) -> Gathered:
        padded = self.receive_padded()
        return [None if x is None else x[: self._num_tokens] for x in padded] if self._padding else padded

    def _scatter_and_gather(self, partial_output: Tensor, prepare: _Prepare) -> Gathered:
        share = self._group.reduce_scatter(partial_output)
        if self._residual is None:
            self._residual = self._residual_kind.start(share)
        else:
            self._residual.output = share
        return self._gather(prepare(self._residual))

    def _take_and_gather(self, activations: Sequence[Tensor], prepare: _Prepare) -> Gathered:
        start, stop, size = self._group.share(self._num_tokens)
        shares = [x.new_zeros((size, *x.shape[1:])) for x in activations]
        for share, x in zip(shares, activations, strict=True):
            share[: stop - start] = x[self.tokens][start:stop]
        self._residual = Residual(*shares)
        return self._gather(prepare(self._residual))

    def _gather(self, prepared: Gathered) -> Gathered:
        shares = [tensor.contiguous() for tensor in prepared if tensor is not None]
        self._group.gather_shares(shares, gathered := self._exchanges.new_outputs(shares, self._group.size))
        return [None if tensor is None else gathered.pop(0) for tensor in prepared]


def cut_in_halves(num_tokens: int, num_ranks: int) -> list[slice]:
    """The ranks divide the second exactly, as they do the last tokens of a step that attend by token."""
    middle = num_tokens - round_up(cdiv(num_tokens, 2), num_ranks)
    return [slice(0, middle), slice(middle, num_tokens)]


def forward_overlapped(
    batch: Batch,
    group: Group,
    embed: Callable[[Tensor], Tensor],
    residual_kind: ResidualKind,
    layers: Sequence[DecoderLayer],
    finish: _Prepare,
) -> list[Tensor]:
    """What `finish` makes, for all tokens. `embed` gives this rank's part of a sum, as each sublayer does."""
    exchanges, cross_layer = batch.exchanges, CrossLayerState()
    assert exchanges is not None
    halves = [
        _Half(tokens, group, exchanges, residual_kind) for tokens in cut_in_halves(len(batch.token_ids), group.size)
    ]
    first, *following = (_input_of(layer.before_attention, layer.attention) for layer in layers)
    for half in halves:
        if batch.activations:
            half.resume(batch.activations, first)
        else:
            half.send(embed(half.pad(batch.token_ids[half.tokens])), first)
    for layer, prepare in zip(layers, [*following, finish], strict=True):
        _run_attention(layer, halves, batch, cross_layer)
        for half in halves:
            half.send(layer.mlp.apply(half.receive_padded()), prepare)
    return [torch.cat(parts) for parts in zip(*(half.receive() for half in halves), strict=True)]


def _run_attention(layer: DecoderLayer, halves: list[_Half], batch: Batch, cross_layer: CrossLayerState) -> None:
    attention = layer.attention
    for half, attended in zip(halves, attention.attend_in_halves(halves, batch, cross_layer), strict=True):
        half.send(attention.project_attended(half.pad(attended)), _input_of(layer.before_mlp, layer.mlp))
