"""Local copies that stand in for collectives, so that one GPU can time one rank of several. The server has none.

What a rank would get from the others is a copy of its own, and a sum is its own part. So the results mean nothing, but
they are spread as real ones are. Each stand-in copies at least as many bytes as the link would bring.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.distributed.exchanges import EXCHANGE_MULTIPROCESSORS
from glm_ray.distributed.group import Group
from glm_ray.integers import cdiv

_LINK_BYTES_PER_US, _EXCHANGE_US = 350e3, 8
_TILE_PAIRS = 2048


class Exchanged(NamedTuple):
    collective: str
    received_bytes: int  # from other GPUs

    @property
    def link_us(self) -> float:
        return self.received_bytes / _LINK_BYTES_PER_US + _EXCHANGE_US


@dataclass
class Link:
    """What the stand-ins of one rank share."""

    # With this, a stand-in lasts as long as the link would need, and holds as many multiprocessors as NCCL may.
    takes_its_time: bool = False
    exchanged: list[Exchanged] = field(default_factory=list)


@triton.jit(do_not_specialize=["count", "copies", "nanoseconds"])
def _stand_in(
    source: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    copies: tl.tensor,
    nanoseconds: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Copies `count` pairs of words so many times, and ends no earlier than `nanoseconds` after it began."""
    now = tl.extra.cuda.globaltimer()
    deadline = now + nanoseconds
    for start in range(tl.program_id(0) * TILE, count, tl.num_programs(0) * TILE):
        pairs = start + tl.arange(0, TILE)[:, None]
        offsets = 2 * pairs + tl.arange(0, 2)[None, :]
        words = tl.load(source + offsets, pairs < count)
        for copy in range(copies):
            tl.store(target + 2 * (copy * count) + offsets, words, pairs < count)
    while now < deadline:
        now = tl.extra.cuda.globaltimer()


@dataclass
class LocalGroup(Group):
    link: Link = field(default_factory=Link)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._copy("all-reduce", x, torch.empty_like(x), passes=2)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self._copy("reduce-scatter", x, torch.empty_like(x)).chunk(self.size)[self.rank]

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._copy("all-gather", x, x.new_empty((self.size, *x.shape)) if out is None else out)

    def all_to_all(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._copy("all-to-all", x, torch.empty_like(x) if out is None else out)

    def gather_rows(self, x: Tensor) -> None:
        self._copy("all-gather", x.chunk(self.size)[self.rank].clone(), x)

    def gather_columns(self, x: Tensor, out: Tensor) -> None:
        out.unflatten(1, (self.size, -1)).copy_(self.all_gather(x).transpose(0, 1))

    def broadcast(self, x: Tensor) -> Tensor:
        self.link.exchanged.append(Exchanged("broadcast", x.nbytes))
        return x

    def _copy(self, collective: str, x: Tensor, out: Tensor, passes: int = 1) -> Tensor:
        """Fills `out` with `x`, repeated. A ring takes an all-reduce's bytes over the link in two passes."""
        exchanged = Exchanged(collective, passes * out.nbytes // self.size * (self.size - 1))
        self.link.exchanged.append(exchanged)
        x, size_bytes = x.contiguous(), x.nbytes
        if (size_bytes | x.data_ptr() | out.data_ptr()) % 16:  # a few bytes, of checksums or the like
            out.view(-1, x.numel()).copy_(x.view(-1))
            return out
        blocks, nanoseconds = cdiv(size_bytes, 16 * _TILE_PAIRS), 0
        if self.link.takes_its_time:
            blocks, nanoseconds = min(blocks, EXCHANGE_MULTIPROCESSORS), int(1000 * exchanged.link_us)
        words = (x.view(-1).view(torch.int64), out.view(-1).view(torch.int64))
        counts = (size_bytes // 16, out.nbytes // size_bytes, nanoseconds)
        _stand_in[(blocks,)](*words, *counts, TILE=_TILE_PAIRS, num_warps=16)
        return out
