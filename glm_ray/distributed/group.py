"""Tensor parallelism: each rank's share of a dimension, and the collectives that join the results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from glm_ray.kernels.interface import AllReduceBuffers

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed after torch 2.11
_TRIAL_ELEMENTS = 2**20  # enough for NCCL to use the protocol of large messages


class Share(NamedTuple):
    """Indexes [start, stop) of a dimension, followed by zeros up to `size`. Zero padding is exact."""

    start: int
    stop: int
    size: int

    def times(self, width: int) -> "Share":
        return Share(self.start * width, self.stop * width, self.size * width)


def _share(index: int, parts: int, total: int, alignment: int = 1) -> Share:
    size = -(-total // (parts * alignment)) * alignment
    return Share(min(index * size, total), min((index + 1) * size, total), size)


def _wait(requests: list[Any]) -> None:
    for request in requests:
        request.wait()


@dataclass
class Group:
    """Until `join`, collectives do nothing, so that a rank can load and compile at its own pace."""

    rank: int = 0
    size: int = 1
    joined: bool = False
    all_reduce_buffers: AllReduceBuffers | None = None
    pace: Callable[[], None] | None = None  # during start-up, so that a power budget can pause a step between layers

    def share(self, total: int, alignment: int = 1) -> Share:
        return _share(self.rank, self.size, total, alignment)

    def share_heads(self, query: int, key_value: int) -> tuple[Share, Share]:
        """With fewer key-value heads than ranks, ranks repeat a head and divide its queries."""
        repeats = max(1, self.size // key_value)
        per_key_value = query // key_value
        own = _share(self.rank // repeats, self.size // repeats, key_value)
        if repeats == 1 or own.start == own.stop:
            return own.times(-(-per_key_value // repeats)), own
        within = _share(self.rank % repeats, repeats, per_key_value)
        first = own.start * per_key_value
        return Share(first + within.start, first + within.stop, within.size), own

    def connect(self, rendezvous_path: str, device: torch.device, timeout_s: float) -> None:
        """All ranks are on one host, so they meet through a file and open no rendezvous port."""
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
        ones = torch.ones(_TRIAL_ELEMENTS, device=device)
        if not (replace(self, joined=True).all_reduce(ones) == self.size).all():
            raise ConnectionError("an all-reduce gave a wrong sum")

    def join(self) -> None:
        """After `connect`."""
        self.joined = self.size > 1

    def all_reduce_buffers_for(self, x: Tensor) -> AllReduceBuffers | None:
        """None if `x` is for `all_reduce`."""
        return (
            self.all_reduce_buffers
            if self.all_reduce_buffers and len(x) <= len(self.all_reduce_buffers.parts[0])
            else None
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.pace:
            self.pace()
        if not self.joined:
            return x
        if x.is_cuda:
            dist.all_reduce(x)
            return x
        # gloo's own ring wakes each process again and again: with four ranks on two cores it took 5.5 ms, this 0.7.
        if self.rank > 0:
            dist.send(x, 0)
            dist.recv(x, 0)
            return x
        parts = {rank: torch.empty_like(x) for rank in range(1, self.size)}
        _wait([dist.irecv(part, rank) for rank, part in parts.items()])
        total = torch.stack([x, *parts.values()]).sum(0)
        _wait([dist.isend(total, rank) for rank in parts])
        return total

    def gather_columns(self, x: Tensor, out: Tensor) -> None:
        """Every rank's [rows, width], side by side in `out` [rows, size * width]."""
        parts = x.new_zeros((self.size, *x.shape))
        if self.joined:
            _all_gather(parts.flatten(0, 1), x)
        out.unflatten(1, (self.size, -1)).copy_(parts.transpose(0, 1))

    def gather_rows(self, x: Tensor) -> None:
        """Each rank has written its equal share of the rows, and gets the others'."""
        if self.joined:
            _all_gather(x, x.chunk(self.size)[self.rank].clone())

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's value."""
        if self.joined:
            dist.broadcast(x, src=0)
        return x
