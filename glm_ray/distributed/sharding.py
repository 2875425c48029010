"""Tensor parallelism's arithmetic: which part of a weight's dimension each rank holds."""

from typing import NamedTuple

from glm_ray.config.parallel import Placement
from glm_ray.integers import cdiv, round_up


class Share(NamedTuple):
    """Indexes [start, stop) of a dimension, followed by zeros up to `size`. The zeros change no result."""

    start: int
    stop: int
    size: int

    def times(self, width: int) -> "Share":
        """The same share, of a dimension in which each index stands for `width` elements."""
        return Share(self.start * width, self.stop * width, self.size * width)


class HeadShares(NamedTuple):
    query: Share
    key_value: Share


class CachedHeads(NamedTuple):
    """The heads of a cache that one rank holds. Its values go head by head, once or several times over."""

    share: Share
    head_size: int  # values of one head that lie together


def split(rank: int, num_ranks: int, total: int, alignment: int = 1) -> Share:
    """All shares have one size, a multiple of `alignment`. So the last ranks may hold padding, or nothing else."""
    size = round_up(cdiv(total, num_ranks), alignment)
    return Share(min(rank * size, total), min((rank + 1) * size, total), size)


def split_heads(rank: int, num_ranks: int, query_heads: int, kv_heads: int) -> HeadShares:
    """With fewer KV heads than ranks, several ranks hold the same KV head and divide its query heads."""
    ranks_per_kv_head = _ranks_per_kv_head(num_ranks, kv_heads)
    queries_per_kv_head = query_heads // kv_heads
    kv_share = split(rank // ranks_per_kv_head, num_ranks // ranks_per_kv_head, kv_heads)
    is_only_padding = kv_share.start == kv_share.stop
    if ranks_per_kv_head == 1 or is_only_padding:
        return HeadShares(kv_share.times(cdiv(queries_per_kv_head, ranks_per_kv_head)), kv_share)
    within_kv_head = split(rank % ranks_per_kv_head, ranks_per_kv_head, queries_per_kv_head)
    first_query = kv_share.start * queries_per_kv_head
    query_share = Share(first_query + within_kv_head.start, first_query + within_kv_head.stop, within_kv_head.size)
    return HeadShares(query_share, kv_share)


def place_kv_heads(rank: int, num_ranks: int, kv_heads: int) -> Placement:
    """Of the cache of the KV heads that `split_heads` gives a rank."""
    copies = _ranks_per_kv_head(num_ranks, kv_heads)
    return Placement(rank // copies, num_ranks // copies, rank % copies, copies)


def _ranks_per_kv_head(num_ranks: int, kv_heads: int) -> int:
    return max(1, num_ranks // kv_heads)
