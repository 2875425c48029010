"""What the checks need of a cluster's nodes. cli/doctor_nodes.py provides it through Ray."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, Protocol, TypeVar

_Item = TypeVar("_Item")


class NodeError(Exception):
    """A process on a node has failed, died or not answered. The message names the node."""


class Process(Protocol):
    async def call(self, method: str, *arguments: Any) -> Any:
        """Raises NodeError, also once the time for a check is up."""


class Node(Protocol):
    name: str
    address: str
    num_gpus: float

    async def reserve_gpu(self) -> bool:
        """Holds a whole GPU until the checks end, if there is one that nothing else holds."""

    def process(self, kind: type, *arguments: Any, on_gpu: bool = False) -> AbstractContextManager[Process]:
        """`kind(*arguments)` in a process of its own, which sees the reserved GPU or else none."""


def names(nodes: Sequence[Node]) -> str:
    *others, last = (node.name for node in nodes)
    return f"{', '.join(others)} and {last}" if others else last


def rounds_of_neighbours(nodes: Sequence[_Item]) -> list[list[tuple[_Item, _Item]]]:
    """Pairs each node with the next, in at most two rounds. No node is in two pairs of a round."""
    pairs = list(pairwise(nodes))
    return [round_ for round_ in (pairs[::2], pairs[1::2]) if round_]


async def outcome(work: Awaitable[_Item]) -> _Item | NodeError:
    try:
        return await work
    except NodeError as error:
        return error


async def together(*calls: Awaitable[Any]) -> list[Any]:
    """For calls that wait for each other, so that the first failure ends them all."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
