"""Local copies that stand in for collectives, so that one GPU can time one rank of several. The server has none.

What a rank would get from the others is a copy of its own, and a sum is its own part. So the results mean nothing, but
they are spread as real ones are. Each stand-in copies at least as many bytes as the link would bring.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.distributed.exchanges import EXCHANGE_MULTIPROCESSORS
from glm_ray.distributed.group import Group
from glm_ray.integers import cdiv
from glm_ray.kernels.runtime.launch import direct_launch

_LINK_BYTES_PER_US, _EXCHANGE_US = 350e3, 8
_TILE_PAIRS, _MAX_TENSORS = 2048, 4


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


@triton.jit
def _repeat(source: tl.tensor, target: tl.tensor, count: tl.tensor, copies: tl.tensor, TILE: tl.constexpr) -> None:
    """Copies `count` pairs of words so many times."""
    for start in range(tl.program_id(0) * TILE, count, tl.num_programs(0) * TILE):
        pairs = start + tl.arange(0, TILE)[:, None]
        offsets = 2 * pairs + tl.arange(0, 2)[None, :]
        words = tl.load(source + offsets, pairs < count)
        for copy in range(copies):
            tl.store(target + 2 * (copy * count) + offsets, words, pairs < count)


@triton.jit(do_not_specialize=["count_0", "count_1", "count_2", "count_3", "copies", "nanoseconds"])
def _stand_in(
    source_0: tl.tensor, target_0: tl.tensor, count_0: tl.tensor,
    source_1: tl.tensor, target_1: tl.tensor, count_1: tl.tensor,
    source_2: tl.tensor, target_2: tl.tensor, count_2: tl.tensor,
    source_3: tl.tensor, target_3: tl.tensor, count_3: tl.tensor,
    copies: tl.tensor, nanoseconds: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Ends no earlier than `nanoseconds` after it began."""
    now = tl.extra.cuda.globaltimer()
    deadline = now + nanoseconds
    _repeat(source_0, target_0, count_0, copies, TILE)
    _repeat(source_1, target_1, count_1, copies, TILE)
    _repeat(source_2, target_2, count_2, copies, TILE)
    _repeat(source_3, target_3, count_3, copies, TILE)
    while now < deadline:
        now = tl.extra.cuda.globaltimer()


@cache
def _compiled_stand_in() -> Callable[..., None]:
    """It takes tensors of any dtype as words, and spares the host Triton's dispatch."""
    nothing = [torch.int64, torch.int64, 0] * _MAX_TENSORS
    return direct_launch(_stand_in.warmup(*nothing, 1, 0, _TILE_PAIRS, grid=(1,), num_warps=16))


@dataclass
class LocalGroup(Group):
    link: Link = field(default_factory=Link)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._copy("all-reduce", x, torch.empty_like(x), passes=2)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self._own_rows(self._copy("reduce-scatter", x, torch.empty_like(x)))

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._copy("all-gather", x, x.new_empty((self.size, *x.shape)) if out is None else out)

    def gather_shares(self, shares: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
        self._copy_each("all-gather", shares, outs, passes=1)

    def all_to_all(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._copy("all-to-all", x, torch.empty_like(x) if out is None else out)

    def gather_rows(self, x: Tensor) -> None:
        self._copy("all-gather", self._own_rows(x).clone(), x)

    def gather_columns(self, x: Tensor, out: Tensor) -> None:
        out.unflatten(1, (self.size, -1)).copy_(self.all_gather(x).transpose(0, 1))

    def broadcast(self, x: Tensor) -> Tensor:
        self.link.exchanged.append(Exchanged("broadcast", x.nbytes))
        return x

    def _copy(self, collective: str, x: Tensor, out: Tensor, passes: int = 1) -> Tensor:
        self._copy_each(collective, [x.contiguous()], [out], passes)
        return out

    def _copy_each(self, collective: str, sources: Sequence[Tensor], outs: Sequence[Tensor], passes: int) -> None:
        """Fills each of `outs` with its source, repeated. A ring takes an all-reduce over the link in two passes."""
        exchanged = Exchanged(collective, passes * sum(out.nbytes for out in outs) // self.size * (self.size - 1))
        self.link.exchanged.append(exchanged)
        arguments = [0, 0, 0] * _MAX_TENSORS
        for index, (x, out) in enumerate(zip(sources, outs, strict=True)):
            size_bytes, source, target = x.nbytes, x.data_ptr(), out.data_ptr()
            if (size_bytes | source | target) % 16:  # checksums, or the routes of an odd number of tokens
                out.view(-1, x.numel()).copy_(x.view(-1))
            else:
                arguments[3 * index : 3 * index + 3] = source, target, size_bytes // 16
        blocks, nanoseconds = cdiv(sources[0].nbytes, 16 * _TILE_PAIRS), 0
        if self.link.takes_its_time:
            blocks, nanoseconds = min(blocks, EXCHANGE_MULTIPROCESSORS), int(1000 * exchanged.link_us)
        copies = outs[0].nbytes // sources[0].nbytes
        _compiled_stand_in()((blocks, 1), *arguments, copies, nanoseconds, _TILE_PAIRS)
