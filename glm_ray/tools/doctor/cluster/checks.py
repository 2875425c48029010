"""The checks, in order. Nodes and pairs are checked at the same time, so a larger cluster takes no more rounds."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from glm_ray.tools.doctor.cluster.gpu_links import check_nccl, check_transfers
from glm_ray.tools.doctor.cluster.nodes import Node, names
from glm_ray.tools.doctor.cluster.own_links import check_links
from glm_ray.tools.doctor.cluster.releases import check_releases
from glm_ray.tools.doctor.findings import Finding


async def check_cluster(all_nodes: Sequence[Node], device: str, timeout_s: float) -> AsyncIterator[list[Finding]]:
    """`device` is auto, cuda or cpu."""
    findings, nodes = await check_releases(all_nodes)
    yield findings
    if len(all_nodes) == 1:
        yield [Finding("the rest", "skipped", "there is one node. Check its own links without --cluster")]
        return
    if left_out := [node for node in all_nodes if node not in nodes]:
        yield [Finding("the rest", "skipped", f"for {names(left_out)}, where links need what has failed")]
    if len(nodes) < 2:
        return
    async for findings in check_links(nodes, timeout_s):
        yield findings
    async for findings in _check_gpu_links(nodes, device, timeout_s):
        yield findings


async def _check_gpu_links(nodes: Sequence[Node], device: str, timeout_s: float) -> AsyncIterator[list[Finding]]:
    gpu_nodes = [node for node in nodes if node.num_gpus]
    with_gpu = []
    if device != "cpu" and len(gpu_nodes) > 1:
        are_reserved = await asyncio.gather(*(node.reserve_gpu() for node in gpu_nodes))
        with_gpu = [node for node, is_reserved in zip(gpu_nodes, are_reserved, strict=True) if is_reserved]
    if len(gpu_nodes) == 1:
        yield [Finding("NIXL transfer", "skipped", f"no node but {names(gpu_nodes)} has GPUs, so KV stays there")]
    # Beside nodes with GPUs, one without holds no KV, and its slower network would be a false alarm.
    async for findings in check_transfers(gpu_nodes or nodes, with_gpu):
        yield findings
    async for findings in check_nccl(with_gpu, timeout_s):
        yield findings
    if not (reason := _why_without_gpus(gpu_nodes, with_gpu, device)):
        return
    if device == "cuda":
        yield [Finding("NCCL", "FAILED", reason, "Free a GPU on each of two nodes or more, or use --device auto.")]
    else:
        yield [Finding("NCCL", "skipped", reason)]


def _why_without_gpus(gpu_nodes: list[Node], with_gpu: list[Node], device: str) -> str | None:
    if device == "cpu":
        return "--device cpu uses no GPU"
    if len(gpu_nodes) < 2:
        return "it needs two nodes with GPUs"
    if busy := [node for node in gpu_nodes if node not in with_gpu]:
        return f"no GPU is free on {names(busy)}"
    return None
