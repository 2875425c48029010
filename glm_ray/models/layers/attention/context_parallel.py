"""Absorbed MLA over a latent cache that the ranks of a context group divide, each storing every nth position.

A rank has only its own heads' queries, and only its own positions' latents, so one of the two must travel. Either way
the rank then runs all of the group's heads over its share of the work:

- By position: it gets all the queries, and attends to the keys that it stores. The partial attentions go back to the
  heads' owners, which merge them in rank order.
- By token: it gets the context's latents, a bounded piece at a time, and the queries of its share of the tokens.

A step's long chunks go by token if that costs less. Dense MLA expands them instead, and only calls `gather`.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.config.model_config import MlaConfig
from glm_ray.distributed.exchanges import Exchange, ExchangeStream
from glm_ray.integers import cdiv
from glm_ray.kernels.interface import (
    PARTIAL_TAIL,
    AttentionMetadata,
    HeldKeys,
    HostAttentionMetadata,
    KeyLists,
    MlaCache,
    Selection,
    upload,
)
from glm_ray.models.interface import Batch, RankContext

GATHERED_TOKENS = 2**18  # of context at once
_MAX_UNPLANNED_TOKENS = 128  # so few always go by position
_EXCHANGED_TOKENS = 256  # that go by position in one round
_ROUND_BYTES = 10_000_000  # what NVLink would move in the fixed time of a round: some 30 µs


class _Piece(NamedTuple):
    pages: Tensor
    held: HeldKeys  # once they are gathered


class SentQueries(NamedTuple):
    """Those of half of an overlapped pass. Its first tokens may go by position."""

    tokens: slice
    by_position: Tensor  # [tokens, heads, width]
    by_token: Exchange[Tensor] | None  # [ranks, own tokens, heads, width]


def _once_returned(out: Tensor, returned: Exchange[Tensor] | None) -> Tensor:
    if returned:
        returned.wait()
    return out[..., :-PARTIAL_TAIL].transpose(0, 1)


class ContextParallel:
    """A group of one rank has no use for `attend`. Layers that may go by token share one."""

    def __init__(self, context: RankContext[MlaConfig], gathered_tokens: int = 0) -> None:
        """`gathered_tokens` is the size of a piece of context. With 0 nothing goes by token."""
        config, self.group, self._ops = context.config, context.context_group, context.ops
        rank, rope_width, dtype = config.kv_lora_rank, config.qk_rope_head_dim, context.dtype
        # What a rank receives for each token that goes by position, and for each token of a gathered context.
        heads = self.group.size * context.group.share(config.num_attention_heads).size
        self._query_bytes = heads * (2 * rank + rope_width) * dtype.itemsize
        self._context_bytes = (rank + rope_width) * dtype.itemsize
        self._gathered_tokens = gathered_tokens if self.group.size > 1 else 0
        self._latents = torch.empty((self._gathered_tokens, rank), dtype=dtype, device=context.device)
        self._rope_keys = torch.empty((self._gathered_tokens, rope_width), dtype=dtype, device=context.device)
        self._tokens_by_token = 0  # the step's last ones
        self._pieces: list[_Piece] = []

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        """Sequences come in order of their token counts, so those that go by token are the last few."""
        self._tokens_by_token, self._pieces = 0, []
        query_lens, lengths = host_metadata.query_lens, host_metadata.lengths
        if not self._gathered_tokens or query_lens[-1] == 1:
            return
        # By token a rank gets only its share of the queries, and in one round, but all of the context.
        token_bytes = self._query_bytes * (1 - 1 / self.group.size) + _ROUND_BYTES / _EXCHANGED_TOKENS
        saved_bytes = query_lens * token_bytes - lengths * float(self._context_bytes)
        saved_by_count = np.append(0, saved_bytes[query_lens > 1][::-1].cumsum())
        self.plan_by_token(host_metadata, first_sequence=len(query_lens) - int(saved_by_count.argmax()))

    def plan_by_token(self, host_metadata: HostAttentionMetadata, first_sequence: int) -> None:
        """From that sequence on, whatever it costs. A remainder that the ranks can't share equally goes by position."""
        size, page_size = self.group.size, host_metadata.page_size
        self._tokens_by_token = int(host_metadata.query_lens[first_sequence:].sum()) // size * size
        if self._tokens_by_token:
            tables = zip(host_metadata.pages[first_sequence:], host_metadata.lengths[first_sequence:], strict=True)
            pages = np.concatenate([table[: cdiv(int(length), page_size)] for table, length in tables])
            self._pieces = list(self._cut_into_pieces(pages, page_size))

    def follows_plan(self, num_tokens: int) -> bool:
        """Whether `attend` depends on `plan` for so many tokens. If not, it can be part of any graph."""
        return self._gathered_tokens > 0 and num_tokens > _MAX_UNPLANNED_TOKENS

    def own_slots(self, slot_mapping: Tensor) -> Tensor:
        """From slots of the whole pool to those of this rank's cache, or -1 for a token that another rank stores."""
        rank, size = self.group.rank, self.group.size
        return slot_mapping if size == 1 else torch.where(slot_mapping % size == rank, slot_mapping // size, -1)

    def gather(self, own: Tensor) -> Tensor:
        """From this rank's part of some pages [pages, its tokens of each, width] to all their tokens, in order."""
        if self.group.size > 1:
            own = self.group.all_gather(own).permute(1, 2, 0, 3)
        return own.flatten(0, -2)

    def new_queries(self, like: Tensor, width: int) -> Tensor:
        """[heads, tokens, width], to fill and pass to `attend`. `like` is [tokens, heads, any]."""
        num_tokens, heads, _ = like.shape
        if self.group.size == 1:
            return like.new_empty((heads, num_tokens, width))
        return like.new_empty((num_tokens, heads, width)).transpose(0, 1)  # so that a range of tokens can be sent

    def attend(
        self, q: Tensor, cache: MlaCache, metadata: AttentionMetadata, selection: Selection | None, scale: float
    ) -> Tensor:
        """As `KernelBackend.mla_attention`, for this rank's heads."""
        q, rank = q.transpose(0, 1), cache.latents.shape[2]
        out = q.new_empty((*q.shape[:2], rank + PARTIAL_TAIL))
        num_by_position = len(q) - self._tokens_by_token if self.follows_plan(len(q)) else len(q)
        self._in_rounds(q[:num_by_position], cache, metadata, selection, 0, scale, out)
        if num_by_position < len(q):
            assert selection is not None
            received = self.group.all_to_all(self._by_rank(q[num_by_position:]))
            contexts = (self._gather_pages(self._take_pages(cache, piece.pages)) for piece in self._pieces)
            [total] = self._by_token([(num_by_position, received)], contexts, metadata, selection, scale)
            self.group.all_to_all(total, self._by_rank(out[num_by_position:]))
        return out[..., :rank].transpose(0, 1)

    # `attend` for an overlapped pass in which some tokens go by token.

    @property
    def goes_by_token(self) -> bool:
        return self._tokens_by_token > 0

    def send_queries(self, q: Tensor, tokens: slice, batch: Batch) -> SentQueries:
        """q is from `new_queries`, for those of the step's tokens."""
        assert batch.exchanges is not None
        q, first_by_token = q.transpose(0, 1), len(batch.token_ids) - self._tokens_by_token
        if tokens.stop <= first_by_token:
            return SentQueries(tokens, q, None)
        num_by_position = max(0, first_by_token - tokens.start)
        by_token = self._by_rank(q[num_by_position:])
        received = batch.exchanges.start(partial(self.group.all_to_all, by_token, torch.empty_like(by_token)))
        return SentQueries(tokens, q[:num_by_position], received)

    def start_gathering(self, cache: MlaCache, exchanges: ExchangeStream, piece: int = 0) -> Exchange[MlaCache]:
        return exchanges.start(partial(self._gather_pages, self._take_pages(cache, self._pieces[piece].pages)))

    def attend_to_sent(
        self,
        sent: list[SentQueries],
        first_context: Exchange[MlaCache],
        cache: MlaCache,
        batch: Batch,
        selection: Selection,
        scale: float,
    ) -> Iterator[Tensor]:
        """The result for each half, which is waited for when it is taken. `first_context` is from `start_gathering`."""
        exchanges, width = batch.exchanges, cache.latents.shape[2] + PARTIAL_TAIL
        assert exchanges is not None
        outputs = [q.new_empty((tokens.stop - tokens.start, q.shape[1], width)) for tokens, q, _ in sent]
        queries = ((tokens.start + len(q), by_token.wait()) for tokens, q, by_token in sent if by_token)
        contexts = (
            (self.start_gathering(cache, exchanges, piece) if piece else first_context).wait()
            for piece in range(len(self._pieces))
        )
        totals = self._by_token(queries, contexts, batch.metadata, selection, scale)
        returns: list[Exchange[Tensor] | None] = []
        for half, out in zip(sent, outputs, strict=True):
            if not half.by_token:
                returns.append(None)
                continue
            send_back = partial(self.group.all_to_all, next(totals), self._by_rank(out[len(half.by_position) :]))
            if half is sent[-1]:  # now the least is under way that the tokens by position must wait for
                self._finish_by_position(sent, outputs, cache, batch, selection, scale)
            returns.append(exchanges.start(send_back))
        return map(_once_returned, outputs, returns)

    def _finish_by_position(
        self,
        sent: list[SentQueries],
        outputs: list[Tensor],
        cache: MlaCache,
        batch: Batch,
        selection: Selection,
        scale: float,
    ) -> None:
        assert batch.exchanges is not None
        for (tokens, q, _), out in zip(sent, outputs, strict=True):
            if len(q):
                batch.exchanges.wait_for_all()
                self._in_rounds(q, cache, batch.metadata, selection, tokens.start, scale, out)

    def _by_rank(self, x: Tensor) -> Tensor:
        """From [tokens, ...] to [ranks, each one's share of the tokens, ...]."""
        return x.view(self.group.size, -1, *x.shape[1:])

    def _in_rounds(
        self,
        q: Tensor,
        cache: MlaCache,
        metadata: AttentionMetadata,
        selection: Selection | None,
        first_token: int,
        scale: float,
        out: Tensor,
    ) -> None:
        """By position, into the first rows of `out`."""
        for start in range(0, len(q), _EXCHANGED_TOKENS):
            tokens = slice(start, min(start + _EXCHANGED_TOKENS, len(q)))
            self._by_position(q[tokens], cache, metadata, selection, first_token + start, scale, out[tokens])

    def _by_position(
        self,
        q: Tensor,
        cache: MlaCache,
        metadata: AttentionMetadata,
        selection: Selection | None,
        first_token: int,
        scale: float,
        out: Tensor,
    ) -> None:
        group, ops = self.group, self._ops
        if selection:
            own = HeldKeys(cache.latents.shape[1] * group.size, group.size, range(group.rank, group.rank + 1))
            keys = ops.list_keys(metadata, selection, first_token, len(q), own)
        else:
            positions = metadata.positions[first_token : first_token + len(q)]
            keys = KeyLists((positions + (group.size - group.rank)) // group.size)  # its own, up to and with these
            metadata = metadata._replace(slots=metadata.slots[first_token:])
        partials = ops.partial_attention(group.all_gather(q), cache, metadata, keys, scale)
        ops.merge_partials(group.all_to_all(partials), out)

    def _by_token(
        self,
        queries: Iterable[tuple[int, Tensor]],
        contexts: Iterable[MlaCache],
        metadata: AttentionMetadata,
        selection: Selection,
        scale: float,
    ) -> Iterator[Tensor]:
        """Yields the attention of each part of the step, as soon as that has had the last piece of context.

        `queries` has each part's first token, and what this rank received of it. Neither those nor the pieces in
        `contexts` are taken before they are needed, so both may still be on their way.
        """
        totals: dict[int, Tensor] = {}
        for piece, context, parts in zip(self._pieces, contexts, tee(queries, len(self._pieces)), strict=True):
            for first, q in parts:
                totals[first] = self._add_piece(totals.get(first), q, context, piece, metadata, selection, first, scale)
                if piece is self._pieces[-1]:
                    yield totals.pop(first)

    def _add_piece(
        self,
        total: Tensor | None,
        q: Tensor,
        context: MlaCache,
        piece: _Piece,
        metadata: AttentionMetadata,
        selection: Selection,
        first_token: int,
        scale: float,
    ) -> Tensor:
        """The partial attention so far, of this rank's share of the tokens from `first_token` on."""
        ops, own_tokens = self._ops, q.shape[1]
        keys = ops.list_keys(metadata, selection, first_token + self.group.rank * own_tokens, own_tokens, piece.held)
        attended = ops.partial_attention(q, context, metadata, keys, scale)
        if total is None:
            return attended
        ops.merge_partials(torch.stack([total, attended]), total)
        return total

    def _take_pages(self, cache: MlaCache, pages: Tensor) -> MlaCache:
        """FP8 latents are widened here: once, and not for each token that selects them."""
        latents, rope_keys = cache
        return MlaCache(latents[pages].to(self._latents.dtype), None if rope_keys is None else rope_keys[pages])

    def _gather_pages(self, own_pages: MlaCache) -> MlaCache:
        def gather(own: Tensor, buffer: Tensor) -> Tensor:
            size = self.group.size
            gathered = buffer[: size * own.shape[0] * own.shape[1]].view(size, *own.shape)
            return self.group.all_gather(own, gathered).flatten(0, 1)

        latents, rope_keys = own_pages
        return MlaCache(
            gather(latents, self._latents), None if rope_keys is None else gather(rope_keys, self._rope_keys)
        )

    def _cut_into_pieces(self, pages: np.ndarray, page_size: int) -> Iterator[_Piece]:
        """A page that two sequences share is gathered twice, and only its last copy is read."""
        size, device = self.group.size, self._latents.device
        indices = np.full(pages.max() + 1, -1, np.int32)
        indices[pages] = np.arange(len(pages))
        piece_pages = self._gathered_tokens // page_size
        for start in range(0, len(pages), piece_pages):
            piece = pages[start : start + piece_pages]
            within = np.where((indices >= start) & (indices < start + len(piece)), indices - start, np.int32(-1))
            held = HeldKeys(page_size, size, range(size), len(piece), upload(within, device))
            yield _Piece(upload(piece.astype(np.int64), device), held)  # or torch would widen them in every layer
