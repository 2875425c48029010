"""DSA's top-k: scores and selects for all of a model's indexers, as many tokens at a time as a fixed scratch holds.

Every rank has the same keys and pages, so ranks can divide a chunk's tokens and gather what the others selected.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.config.model_config import DsaConfig
from glm_ray.distributed.exchanges import ExchangeStream
from glm_ray.integers import cdiv, round_up
from glm_ray.kernels.interface import AttentionMetadata, HostAttentionMetadata, Selection, upload
from glm_ray.models.interface import BuildContext

SCRATCH_SCORES = 2**26
_MAX_PASS_TOKENS = 4096  # which bounds the selection kernel's own scratch
_KEY_ALIGNMENT = 16


class _Pass(NamedTuple):
    first_token: int
    scores: Tensor  # [tokens, at least the most keys that one of them sees], a view of the scratch
    is_one_sequence: bool
    gathered_tokens: slice | None = None  # if the ranks divide these tokens, and this pass is one rank's share


def _even_sizes(total: int, limit: int) -> list[int]:
    """As few as add up to `total`. A short last pass would leave most of the GPU idle."""
    count = cdiv(total, limit)
    return [(total + index) // count for index in range(count)]


class Selector:
    def __init__(self, context: BuildContext[DsaConfig]) -> None:
        config = context.config
        self._ops = context.ops
        self._group = context.group
        self._pool_tokens = config.pool_tokens
        self._num_selected = config.index_topk // config.pool_tokens  # pools
        scratch_size = max(SCRATCH_SCORES, config.max_position_embeddings + _KEY_ALIGNMENT)  # at least one token's
        self._scratch = torch.empty(scratch_size, dtype=torch.float32, device=context.device)
        self._passes: list[_Pass] = []
        self._scored_tokens: Tensor | None = None

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._passes, self._scored_tokens = [], None
        query_lens, lengths = host_metadata.query_lens, host_metadata.lengths
        num_singles = int((query_lens == 1).sum())  # sequences with one token, which come first
        if num_singles:
            if host_metadata.graphed:  # a graph must do for any length that its page tables can hold
                longest = host_metadata.pages.shape[1] * host_metadata.page_size
            else:
                longest = int(lengths[:num_singles].max())
            self._add_passes(0, num_singles, longest, is_one_sequence=False)

        # A token selects only if it sees more whole pools than are selected. Up to this length it attends to all.
        longest_unselected = (self._num_selected + 1) * self._pool_tokens - 1
        stop_tokens = query_lens.cumsum()
        for sequence in num_singles + np.flatnonzero(lengths[num_singles:] > longest_unselected):
            stop_token, length = int(stop_tokens[sequence]), int(lengths[sequence])
            num_selecting = min(int(query_lens[sequence]), length - longest_unselected)
            self._add_passes(stop_token - num_selecting, stop_token, length, is_one_sequence=True)

    def _add_passes(self, first_token: int, stop_token: int, length: int, is_one_sequence: bool) -> None:
        num_keys = length // self._pool_tokens
        if num_keys <= self._num_selected:
            return
        width = round_up(num_keys, _KEY_ALIGNMENT)
        pass_tokens = min(len(self._scratch) // width, _MAX_PASS_TOKENS)
        scratch = self._scratch[: pass_tokens * width].view(-1, width)
        group = self._group
        if is_one_sequence and group.joined:
            for rank_tokens in _even_sizes((stop_token - first_token) // group.size, pass_tokens):
                gathered = slice(first_token, first_token + rank_tokens * group.size)
                self._passes.append(
                    _Pass(first_token + rank_tokens * group.rank, scratch[:rank_tokens], True, gathered)
                )
                first_token = gathered.stop
        for tokens in _even_sizes(stop_token - first_token, pass_tokens):  # every rank does what they have not divided
            self._passes.append(_Pass(first_token, scratch[:tokens], is_one_sequence))
            first_token += tokens

    def scored_tokens(self) -> Tensor:
        """The indexes of the only tokens whose queries this rank reads in `select`."""
        if self._scored_tokens is None:
            ranges = [np.arange(len(scoring.scores)) + scoring.first_token for scoring in self._passes]
            self._scored_tokens = upload(np.concatenate([np.arange(0), *ranges]), self._scratch.device)
        return self._scored_tokens

    def select(
        self,
        keys: Tensor,
        metadata: AttentionMetadata,
        q: Tensor,
        head_weights: Tensor,
        exchanges: ExchangeStream | None = None,
    ) -> Tensor:
        """[tokens, selected pools]: the cache slot of each pool's first token.

        With `exchanges`, the other ranks' selections have arrived once a later exchange has been waited for.
        """
        selection = Selection(q.new_empty((len(q), self._num_selected), dtype=torch.int32), self._pool_tokens)
        page_size = keys.shape[1] * self._pool_tokens
        for first_token, scores, is_one_sequence, gathered_tokens in self._passes:
            self._ops.index_scores(q, head_weights, keys, metadata, selection, first_token, scores, is_one_sequence)
            self._ops.select_best(scores, metadata, selection, first_token, page_size)
            if gathered_tokens:
                gather = partial(self._group.gather_rows, selection.slot_mapping[gathered_tokens])
                if exchanges:
                    exchanges.start(gather)
                else:
                    gather()
        return selection.slot_mapping
