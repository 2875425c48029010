"""A process group: one rank's place in it, and the collectives between its members."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from glm_ray.config.parallel import GroupName, ParallelLayout, Placement
from glm_ray.distributed.exchanges import EXCHANGE_MULTIPROCESSORS, ExchangeStream
from glm_ray.distributed.peer_all_reduce import PeerAllReduce
from glm_ray.distributed.sharding import HeadShares, Share, split, split_heads

# All three were renamed after torch 2.11.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_GATHER_SEVERAL = (
    "all_gather_single_coalesced"
    if hasattr(dist.ProcessGroup, "all_gather_single_coalesced")
    else "allgather_into_tensor_coalesced"
)
_LINK_CHECK_ELEMENTS = 2**20  # enough for NCCL to use the protocol of large messages


def _wait(requests: list[Any]) -> None:
    for request in requests:
        request.wait()


def _as_bytes(x: Tensor) -> Tensor:
    """Not every backend knows every dtype."""
    return x.view(-1).view(torch.uint8)


@dataclass
class Group:
    """Until `join`, collectives do nothing, so that a rank can load and compile at its own pace."""

    rank: int = 0  # within the group
    size: int = 1
    joined: bool = False
    peer_all_reduce: PeerAllReduce | None = None  # if small sums go through the GPUs' memory
    exchanges: ExchangeStream | None = None  # if long chunks overlap their exchanges. Set it before `connect`
    # Called before each sum over ranks during start-up, so that a power budget can pause a step between layers.
    pace: Callable[[], None] | None = None
    process_group: dist.ProcessGroup | None = None  # None: torch's default, of all the replica's ranks
    exchange_process_group: dist.ProcessGroup | None = None  # the same ranks, for `exchanges`

    @classmethod
    def from_layout(cls, layout: ParallelLayout, name: GroupName, world_rank: int) -> Self:
        members = layout.groups_of(world_rank)[name]
        return cls(members.index(world_rank), len(members))

    def share(self, total: int, alignment: int = 1) -> Share:
        return split(self.rank, self.size, total, alignment)

    def share_heads(self, query_heads: int, kv_heads: int) -> HeadShares:
        return split_heads(self.rank, self.size, query_heads, kv_heads)

    def whole_on_each(self) -> Placement:
        return Placement(copy=self.rank, num_copies=self.size)

    def connect(self, rendezvous_path: str, device: torch.device, timeout_s: float) -> None:
        """Start torch's default process group, which the collectives use, and check it with one all-reduce.

        Its ranks are one stage, on one host, so they meet through a file and open no rendezvous port.
        """
        if self.size == 1:
            return
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.FileStore(rendezvous_path, self.size),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=timeout_s),
            device_id=device if device.type == "cuda" else None,
        )
        ones = torch.ones(_LINK_CHECK_ELEMENTS, device=device)
        if not (replace(self, joined=True).all_reduce(ones) == self.size).all():
            raise ConnectionError("an all-reduce gave a wrong sum")
        self._connect_exchanges(timeout_s)

    def connect_within(self, world: "Group", timeout_s: float) -> None:
        """For a group of neighbours within `world`, which has connected. Every rank of that must call it.

        Of its collectives, only `all_gather` and `all_to_all` may then be used.
        """
        self.exchanges, self.exchange_process_group = world.exchanges, world.exchange_process_group
        if 1 < self.size < world.size:
            self.process_group, _ = dist.new_subgroups(self.size, timeout=timedelta(seconds=timeout_s))
            self._connect_exchanges(timeout_s)

    def _connect_exchanges(self, timeout_s: float) -> None:
        """Beside compute, NCCL's blocks must fit the multiprocessors that are left to them, wherever those lie.

        So exchanges have a communicator of their own, and that limit slows no other collective.
        """
        if not self.exchanges:
            return
        options: Any = None
        timeout = timedelta(seconds=timeout_s)
        if dist.get_backend() == "nccl":
            options = dist.ProcessGroupNCCL.Options()
            options.config.max_ctas, options.config.cga_cluster_size = EXCHANGE_MULTIPROCESSORS, 1
            options._timeout = timeout  # torch warns if it differs from the group's
        self.exchange_process_group, _ = dist.new_subgroups(self.size, timeout=timeout, pg_options=options)

    @property
    def _communicator(self) -> dist.ProcessGroup | None:
        """Two that ran at once could start in different orders on different ranks, and wait for each other."""
        if self.exchanges and self.exchanges.is_starting:
            return self.exchange_process_group
        assert not self.exchanges or self.exchanges.is_idle, "a collective must first wait for the exchanges"
        return self.process_group

    def join(self) -> None:
        """From now on the collectives are real. Call it after `connect`."""
        self.joined = self.size > 1

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over all ranks. `x` may be overwritten."""
        if self.pace:
            self.pace()
        if not self.joined:
            return x
        communicator = self._communicator
        if self.peer_all_reduce and self.peer_all_reduce.takes(x):
            return self.peer_all_reduce(x)
        if x.is_cuda:
            dist.all_reduce(x, group=communicator)
            return x
        return self._all_reduce_through_rank_0(x)

    def _all_reduce_through_rank_0(self, x: Tensor) -> Tensor:
        """gloo's ring wakes each process many times. With four ranks on two cores it takes 5.5 ms, and this 0.7."""
        if self.rank > 0:
            dist.send(x, 0)
            dist.recv(x, 0)
            return x
        parts = {rank: torch.empty_like(x) for rank in range(1, self.size)}
        _wait([dist.irecv(part, rank) for rank, part in parts.items()])
        total = torch.stack([x, *parts.values()]).sum(0)
        _wait([dist.isend(total, rank) for rank in parts])
        return total

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's equal share of the rows of the sum over all ranks."""
        if self.pace:
            self.pace()
        if not self.joined:
            return self._own_rows(x).clone()
        if not x.is_cuda:
            return self.all_to_all(x.unflatten(0, (self.size, -1))).sum(0)
        rows, *others = x.shape
        _reduce_scatter(out := x.new_empty((rows // self.size, *others)), x, group=self._communicator)
        return out

    def _own_rows(self, x: Tensor) -> Tensor:
        rows = x.shape[0] // self.size
        return x[self.rank * rows : (self.rank + 1) * rows]

    def gather_columns(self, x: Tensor, out: Tensor) -> None:
        """Every rank's [rows, width], side by side in `out` [rows, size * width]."""
        parts = x.new_zeros((self.size, *x.shape))
        if self.joined:
            _all_gather(parts.flatten(0, 1), x, group=self._communicator)
        out.unflatten(1, (self.size, -1)).copy_(parts.transpose(0, 1))

    def gather_rows(self, x: Tensor) -> None:
        """Each rank has written its equal share of the rows, and gets the others'."""
        if self.joined:
            own = self._own_rows(x)
            _all_gather(x, own if x.is_cuda else own.clone(), group=self._communicator)  # only NCCL gathers in place

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[size, *x.shape]: every rank's `x`."""
        out = x.new_empty((self.size, *x.shape)) if out is None else out
        if self.joined:
            _all_gather(_as_bytes(out), _as_bytes(x), group=self._communicator)
        else:
            _as_bytes(out).zero_()
        return out

    def gather_shares(self, shares: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
        """Fills each of `outs` with every rank's rows of that share, all in one launch."""
        if not self.joined:
            for out in outs:
                _as_bytes(out).zero_()
            return
        # torch's coalescing manager ends in the same call, but first checks and queues each tensor in Python.
        communicator: Any = self._communicator or dist.group.WORLD
        options = dist.distributed_c10d.AllgatherOptions()
        options.asyncOp = False  # so NCCL uses the current stream
        targets, sources = ([_as_bytes(x) for x in tensors] for tensors in (outs, shares))
        if request := getattr(communicator, _GATHER_SEVERAL)(targets, sources, options):
            request.wait()

    def all_to_all(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """x [size, ...] has a part for each rank, and the result a part from each."""
        out = torch.empty_like(x) if out is None else out
        if self.joined:
            dist.all_to_all_single(_as_bytes(out), _as_bytes(x), group=self._communicator)
        else:
            _as_bytes(out).zero_()
        return out

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with rank 0's."""
        if self.joined:
            dist.broadcast(x, src=0, group=self._communicator)
        return x
