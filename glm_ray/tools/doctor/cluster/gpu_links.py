"""NIXL and NCCL between hosts. Each pair gets new processes, so one that hangs or crashes spoils no other."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from glm_ray.tools.doctor.cluster.ends import AllReduceEnd, Read, TransferEnd
from glm_ray.tools.doctor.cluster.nodes import Node, NodeError, names, outcome, rounds_of_neighbours, together
from glm_ray.tools.doctor.findings import Finding
from glm_ray.tools.doctor.links import DIRECT_BYTES_PER_S

_PROMPT_BYTES = 100_000 * 92_544  # GLM-5.2's KV in bf16
_NIXL_ADVICE = (
    "Start the nodes with UCX_LOG_LEVEL=info, and read their workers' logs. UCX_NET_DEVICES, if it is set, must name "
    "an interface that reaches the other host, and its ports must be open. Until it passes, use mode: colocated."
)
_TCP_ADVICE = (
    "Only mode: disaggregated moves KV, and a first reply waits for what decode lacks. Give the nodes RDMA devices "
    "that UCX_NET_DEVICES and UCX_TLS allow, or keep both pools on one host, or use mode: colocated."
)
_SLOW_ADVICE = "Look at the ports' rates in `ibstat`. For GPU memory, load nvidia-peermem or use a driver with DMA-BUF."
_NCCL_ADVICE = (
    "glm-ray serves without it, since no collective leaves a host. To find the fault, which may slow KV too, start the "
    "nodes with NCCL_DEBUG=INFO and read their workers' logs."
)


class _Transfer(NamedTuple):
    reads: dict[Node, Read]  # by reader
    on_gpus: bool

    @property
    def bytes_per_s(self) -> float:
        return min(read.bytes_per_s for read in self.reads.values())

    @property
    def is_over_tcp(self) -> bool:
        return any(read.is_over_tcp for read in self.reads.values())


async def _transfer(first: Node, second: Node, on_gpus: bool) -> _Transfer:
    device = "cuda" if on_gpus else "cpu"
    with (
        first.process(TransferEnd, first.address, device, 0, on_gpu=on_gpus) as first_end,
        second.process(TransferEnd, second.address, device, 1, on_gpu=on_gpus) as second_end,
    ):
        first_source, second_source = await together(first_end.call("source"), second_end.call("source"))
        there = await second_end.call("read", first_source, 0)
        back = await first_end.call("read", second_source, 1)
    return _Transfer({first: back, second: there}, on_gpus)


def _transfer_finding(first: Node, second: Node, transfer: _Transfer | NodeError) -> Finding:
    pair = f"{first.name} to {second.name}"
    if isinstance(transfer, NodeError):
        return Finding("NIXL transfer", "FAILED", f"{pair}: {transfer}", _NIXL_ADVICE)
    text = (
        f"{pair}: {transfer.reads[second].bytes_per_s / 1e9:.3g} GB/s, "
        f"and {transfer.reads[first].bytes_per_s / 1e9:.3g} GB/s back, in {'GPU' if transfer.on_gpus else 'host'} "
        f"memory, {'over TCP' if transfer.is_over_tcp else 'not over TCP'}"
    )
    if not transfer.is_over_tcp and transfer.bytes_per_s < DIRECT_BYTES_PER_S:
        return Finding("NIXL transfer", "warning", f"{text}, but too slow for RDMA", _SLOW_ADVICE)
    return Finding("NIXL transfer", "ok", text)


def _verdict(transfers: list[_Transfer]) -> Finding:
    """What the slowest pair means for a long prompt."""
    over_tcp = [transfer for transfer in transfers if transfer.is_over_tcp]
    bytes_per_s = min(transfer.bytes_per_s for transfer in over_tcp or transfers)
    cost = (
        f"At one rank's {bytes_per_s / 1e9:.3g} GB/s, 100,000 tokens of GLM-5.2 ({_PROMPT_BYTES / 1e9:.1f} GB) "
        f"take {_PROMPT_BYTES / bytes_per_s:,.1f} s"
    )
    if not over_tcp:
        return Finding("KV between hosts", "ok", f"no pair that was measured uses TCP. {cost}")
    nodes_by_rdma: dict[str, list[Node]] = {}
    for node, read in {node: read for transfer in over_tcp for node, read in transfer.reads.items()}.items():
        nodes_by_rdma.setdefault(read.rdma, []).append(node)
    causes = " ".join(f"On {names(nodes)}: {rdma}." for rdma, nodes in nodes_by_rdma.items())
    return Finding("KV between hosts", "warning", f"KV would travel over TCP. {cost}. {causes}", _TCP_ADVICE)


async def check_transfers(nodes: Sequence[Node], with_gpu: Sequence[Node]) -> AsyncIterator[list[Finding]]:
    """In GPU memory between the nodes of `with_gpu`, which have one reserved, and otherwise in host memory."""
    transfers: list[_Transfer] = []
    for pairs in rounds_of_neighbours(sorted(nodes, key=lambda node: node not in with_gpu)):
        work = (_transfer(first, second, first in with_gpu and second in with_gpu) for first, second in pairs)
        results = await asyncio.gather(*map(outcome, work))
        transfers += (result for result in results if isinstance(result, _Transfer))
        yield [_transfer_finding(*pair, result) for pair, result in zip(pairs, results, strict=True)]
    if transfers:
        yield [_verdict(transfers)]


async def _all_reduce(first: Node, second: Node, timeout_s: float) -> Finding:
    pair = f"{first.name} and {second.name}"
    try:
        with (
            first.process(AllReduceEnd, first.address, "cuda", timeout_s, on_gpu=True) as first_end,
            second.process(AllReduceEnd, second.address, "cuda", timeout_s, on_gpu=True) as second_end,
        ):
            port = await first_end.call("listen")
            rates = await together(*(end.call("measure", first.address, port) for end in (first_end, second_end)))
    except NodeError as error:
        return Finding("NCCL", "warning", f"{pair}: {error}", _NCCL_ADVICE)
    return Finding("NCCL", "ok", f"{pair}: an all-reduce between two GPUs, at {min(rates) / 1e9:.3g} GB/s")


async def check_nccl(with_gpu: Sequence[Node], timeout_s: float) -> AsyncIterator[list[Finding]]:
    for pairs in rounds_of_neighbours(with_gpu):
        yield await asyncio.gather(*(_all_reduce(*pair, timeout_s) for pair in pairs))
