"""glm-ray's own ZeroMQ links, which carry requests, tokens and the activations between stages."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any, NamedTuple

from glm_ray.ipc.images import Pixels
from glm_ray.ipc.records import Hello, PeerLost
from glm_ray.ipc.transport import SILENCE_TIMEOUT_S, Endpoint, new_secret
from glm_ray.tools.doctor.cluster.nodes import Node, NodeError, Process, names, outcome, rounds_of_neighbours, together
from glm_ray.tools.doctor.findings import Finding

_CHECK = "links"
_ROUND_TRIPS = 21
_FRAME_BYTES, _FRAMES_IN_FLIGHT, _SENDING_S = 2**20, 8, 0.5
_MORE, _LAST = "more", "last"
_SLOW_BYTES_PER_S = 1e8  # a little under what gigabit Ethernet carries
_SLOW_ROUND_TRIP_S = 0.005
_REACH_ADVICE = (
    "Let the nodes reach each other's Ray addresses on all TCP ports, since the OS chooses them. "
    "If an address is on the wrong network, start that node with --node-ip-address."
)
_SPEED_ADVICE = (
    "Each token waits for every hop between stages, and a prompt's activations cross it. Keep a replica's hosts on "
    "one network of 10 Gbit/s or more, and give its addresses to --node-ip-address. Busy processors slow a link too."
)


class Speed(NamedTuple):
    bytes_per_s: float
    round_trip_s: float


class LinkEnd:
    """Runs on a node. Any record of bytes would do as the load, and `Pixels` is one."""

    def __init__(self, host: str, secret: bytes) -> None:
        self._endpoint = Endpoint(host, secret)

    def address(self) -> str:
        return self._endpoint.address

    def greet(self, peers: list[str], patience_s: float) -> set[str]:
        """Sends to all of them, and returns those that it has heard from."""
        for peer in peers:
            self._endpoint.send(peer, Hello())
        self._endpoint.flush()
        heard: set[str] = set()
        deadline_s = time.monotonic() + patience_s
        while len(heard) < len(peers) and time.monotonic() < deadline_s:
            heard |= {sender for sender, message in self._endpoint.receive() if isinstance(message, Hello)}
        return heard

    def answer(self, peer: str) -> None:
        """Acknowledges each frame of that peer's `measure`."""
        while True:
            for frame in self._frames_from(peer):
                self._send(peer, 0)
                if frame.request_id == _LAST:
                    return

    def measure(self, peer: str) -> Speed:
        round_trip_s = median(self._round_trip_s(peer) for _ in range(_ROUND_TRIPS))
        started_s, sent, arrived = time.perf_counter(), 0, 0
        while (is_sending := time.perf_counter() - started_s < _SENDING_S) or arrived < sent:
            if is_sending and sent - arrived < _FRAMES_IN_FLIGHT:
                self._send(peer, _FRAME_BYTES)
                sent += 1
            else:
                arrived += len(self._frames_from(peer))
        bytes_per_s = arrived * _FRAME_BYTES / (time.perf_counter() - started_s)
        self._round_trip_s(peer, _LAST)
        return Speed(bytes_per_s, round_trip_s)

    def _round_trip_s(self, peer: str, label: str = _MORE) -> float:
        started_s = time.perf_counter()
        self._send(peer, 0, label)
        while not self._frames_from(peer):
            pass
        return time.perf_counter() - started_s

    def _send(self, peer: str, size_bytes: int, label: str = _MORE) -> None:
        self._endpoint.send(peer, Pixels(label, b"", bytes(size_bytes)))
        self._endpoint.flush()

    def _frames_from(self, peer: str) -> list[Pixels]:
        messages = [message for sender, message in self._endpoint.receive() if sender == peer]
        if any(isinstance(message, PeerLost) for message in messages):
            raise ConnectionError(f"its link to {peer} broke")
        return [message for message in messages if isinstance(message, Pixels)]


class _Links:
    """The ends that work so far."""

    def __init__(self, ends: dict[Node, Process]) -> None:
        self.ends = ends
        self._broken: set[frozenset[Node]] = set()
        self._addresses: dict[Node, str] = {}

    async def open(self) -> list[Finding]:
        self._addresses, findings = await self._call_all("address", dict.fromkeys(self.ends, ()))
        return findings

    async def reach(self, patience_s: float) -> list[Finding]:
        """Every node greets every other, all at once."""
        addresses = self._addresses
        peers = {node: [address for other, address in addresses.items() if other is not node] for node in addresses}
        heard, findings = await self._call_all("greet", {node: (peers[node], patience_s) for node in peers})
        for node in heard:
            if unheard := [other for other in heard if other is not node and addresses[other] not in heard[node]]:
                self._broken |= {frozenset((node, other)) for other in unheard}
                text = f"{names(unheard)} can't reach {node.name}, at {addresses[node]}"
                findings.append(Finding(_CHECK, "FAILED", text, _REACH_ADVICE))
        if len(heard) > 1 and not self._broken:
            findings.append(Finding(_CHECK, "ok", f"{len(heard)} nodes reach each other, in both directions"))
        return findings

    def works(self, first: Node, second: Node) -> bool:
        return first in self.ends and second in self.ends and frozenset((first, second)) not in self._broken

    async def measure(self, first: Node, second: Node) -> Finding:
        pair = f"{first.name} to {second.name}"
        try:
            there, back = await self._speed(first, second), await self._speed(second, first)
        except NodeError as error:
            del self.ends[first], self.ends[second]  # they may still be waiting for each other
            advice = f"Small messages got through, so compare the interfaces' MTUs. {_REACH_ADVICE}"
            return Finding(_CHECK, "FAILED", f"{pair}: {error}", advice)
        round_trip_s = min(there.round_trip_s, back.round_trip_s)
        text = (
            f"{pair}: {there.bytes_per_s / 1e9:.3g} GB/s, and {back.bytes_per_s / 1e9:.3g} GB/s back; "
            f"a round trip takes {round_trip_s * 1e3:.2f} ms"
        )
        if min(there.bytes_per_s, back.bytes_per_s) < _SLOW_BYTES_PER_S or round_trip_s > _SLOW_ROUND_TRIP_S:
            return Finding(_CHECK, "warning", f"{text}, which is slow for stages", _SPEED_ADVICE)
        return Finding(_CHECK, "ok", text)

    async def _speed(self, sender: Node, receiver: Node) -> Speed:
        speed, _ = await together(
            self.ends[sender].call("measure", self._addresses[receiver]),
            self.ends[receiver].call("answer", self._addresses[sender]),
        )
        return speed

    async def _call_all(
        self, method: str, arguments: dict[Node, tuple[Any, ...]]
    ) -> tuple[dict[Node, Any], list[Finding]]:
        calls = (outcome(self.ends[node].call(method, *arguments[node])) for node in arguments)
        results, findings = {}, []
        for node, result in zip(arguments, await asyncio.gather(*calls), strict=True):
            if isinstance(result, NodeError):
                del self.ends[node]
                findings.append(Finding(_CHECK, "FAILED", str(result), _REACH_ADVICE))
            else:
                results[node] = result
        return results, findings


async def check_links(nodes: Sequence[Node], timeout_s: float) -> AsyncIterator[list[Finding]]:
    """The key is made for this check, so these ends can't talk to a deployment's."""
    with ExitStack() as processes:
        secret = new_secret()
        links = _Links({node: processes.enter_context(node.process(LinkEnd, node.address, secret)) for node in nodes})
        yield await links.open()
        yield await links.reach(patience_s=min(SILENCE_TIMEOUT_S, timeout_s / 2))
        for pairs in rounds_of_neighbours(list(links.ends)):
            yield await asyncio.gather(*(links.measure(*pair) for pair in pairs if links.works(*pair)))
