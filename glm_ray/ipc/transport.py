"""Ordered messages between processes, over ZeroMQ.

A process has one address, and a peer is just an address. Messages to a peer are collected and leave as one
frame, so a step's tokens cost one send per ingress. A peer that exits, or whose host stops answering, turns
into a PeerLost message: every process cleans up after its peers that way, and none needs to poll Ray.
A peer that turns out to be alive gets a PeerLost too, before anything else, so that both ends start afresh.

Links are encrypted with ZeroMQ's CURVE, under one key pair that all processes share. A client must know a server's
public key to open a link, and CURVE never sends it, so a stranger gets no further than the handshake.
"""

import asyncio
import contextvars
import logging
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
import zmq

from glm_ray.ipc.messages import Message
from glm_ray.ipc.records import PeerLost

logger = logging.getLogger(__name__)

Send = Callable[[str, Message], None]

SILENCE_TIMEOUT_S = 10.0  # ZeroMQ's own thread answers heartbeats, however long a step takes
_HEARTBEATS_PER_TIMEOUT = 10
MAX_FRAME_BYTES = 64 * 2**20  # about twice the largest message that api/limits.py lets a request cause
_CURVE_OVERHEAD_BYTES = 33
_ADDRESS = re.compile(r"tcp://([\d.]+|\[[\da-f:.]+\]):\d+")
WATCH_PERIOD_S = 0.05
_GREETING_PERIOD_S = 2.0
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


class _Link(NamedTuple):
    socket: zmq.Socket  # sends to one peer
    monitor: zmq.Socket  # has input once that connection has ended


def new_secret() -> bytes:
    return zmq.curve_keypair()[1]


def _has_input(socket: zmq.Socket) -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


def _destroy(context: zmq.Context, *_kept_alive: object) -> None:
    context.destroy()


class Endpoint:
    """For one thread at a time. It talks only to endpoints with the same `secret`, which comes from `new_secret`."""

    def __init__(self, host: str, secret: bytes, waits_for_silent_peers: bool = False) -> None:
        """With `waits_for_silent_peers`, a peer is lost only once its connection has closed."""
        self._secret, self._public_key = secret, zmq.curve_public(secret)
        self._waits_for_silent_peers = waits_for_silent_peers
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, ":" in host)
        # No queue limits: admission bounds what is under way, and a send must never block a step.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._context.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES + _CURVE_OVERHEAD_BYTES)
        self._listener = self._context.socket(zmq.PULL)
        self._listener.curve_server, self._listener.curve_secretkey = True, secret
        self._listener.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self.address = self._listener.getsockopt_string(zmq.LAST_ENDPOINT)
        self._links: dict[str, _Link] = {}
        # Left to the garbage collector, a context may go before its sockets, and would then wait for them for ever.
        self._destroy = weakref.finalize(self, _destroy, self._context, self._listener, self._links)
        self._destroy.atexit = False  # another thread may still be using the sockets
        self._unsent: defaultdict[str, list[Message]] = defaultdict(list)
        self._decoder = msgspec.msgpack.Decoder(tuple[str, list[Message]])
        self._given_up: set[str] = set()  # lost peers, who don't know it yet
        self.watched_at_s = time.monotonic()  # other threads read it, to see that this endpoint's thread still runs
        self._greeted_at_s = self.watched_at_s

    def send(self, peer: str, message: Message) -> None:
        """Queues a message for the next flush."""
        self._unsent[peer].append(message)

    def flush(self) -> None:
        for peer, messages in self._unsent.items():
            self._put(self._link(peer), messages)
        self._unsent.clear()

    def receive(self, timeout_s: float = WATCH_PERIOD_S) -> list[tuple[str, Message]]:
        """All that has arrived, with each sender's address. Waits up to `timeout_s` if nothing has."""
        if timeout_s:
            self._listener.poll(max(1, round(timeout_s * 1000)))
        self._greet()
        lost = self._lost_peers()  # looked up first and reported last, after the peer's last words
        received: list[tuple[str, Message]] = []
        while _has_input(self._listener):
            try:
                sender, messages = self._decoder.decode(self._listener.recv())
                if not _ADDRESS.fullmatch(sender):
                    raise ValueError("its sender has no TCP address")
                self._link(sender)  # so that its death is noticed
            except (msgspec.DecodeError, ValueError, zmq.ZMQError) as error:
                logger.warning("Ignored an unreadable frame at %s: %s", self.address, error)
                continue
            received += ((sender, message) for message in messages)
        for peer in lost:
            link, monitor = self._links.pop(peer)
            link.disable_monitor()
            monitor.close()
            link.close()
            self._given_up.add(peer)
            received.append((peer, PeerLost()))
        return received

    def close(self) -> None:
        self._destroy()

    def _link(self, peer: str) -> zmq.Socket:
        """The socket to this peer, which it opens if there is none."""
        if peer not in self._links:
            link = self._context.socket(zmq.PUSH)
            link.curve_secretkey = self._secret
            link.curve_publickey = link.curve_serverkey = self._public_key
            link.setsockopt(zmq.RECONNECT_IVL, -1)  # never: a link that has ended is reported instead
            timeout_ms = 0 if self._waits_for_silent_peers else int(SILENCE_TIMEOUT_S * 1000)  # 0 turns each off
            link.setsockopt(zmq.HEARTBEAT_IVL, timeout_ms // _HEARTBEATS_PER_TIMEOUT)
            for timeout in (zmq.HEARTBEAT_TIMEOUT, zmq.CONNECT_TIMEOUT, zmq.HANDSHAKE_IVL):
                link.setsockopt(timeout, timeout_ms)
            self._links[peer] = _Link(link, link.get_monitor_socket(_ENDINGS, f"inproc://{time.monotonic_ns()}"))
            link.connect(peer)
            if peer in self._given_up:
                self._given_up.remove(peer)
                self._put(link, [PeerLost()])
        return self._links[peer].socket

    def _put(self, link: zmq.Socket, messages: list[Message]) -> None:
        frame = msgspec.msgpack.encode((self.address, messages))
        if len(frame) > MAX_FRAME_BYTES and len(messages) > 1:
            middle = len(messages) // 2
            self._put(link, messages[:middle])
            self._put(link, messages[middle:])
            return
        with suppress(zmq.Again):  # the link has ended, which `receive` is about to report
            link.send(frame, zmq.NOBLOCK)

    def _greet(self) -> None:
        """An empty frame now and then, which a peer that has given up on this process answers by saying so."""
        if time.monotonic() - self._greeted_at_s > _GREETING_PERIOD_S:
            self._greeted_at_s = time.monotonic()
            for link in self._links.values():
                self._put(link.socket, [])

    def _lost_peers(self) -> list[str]:
        if time.monotonic() - self.watched_at_s < WATCH_PERIOD_S:
            return []
        self.watched_at_s = time.monotonic()
        return [peer for peer, link in self._links.items() if _has_input(link.monitor)]


class AsyncEndpoint(Endpoint):
    """Hands messages to `handle` on the running event loop, and flushes once per turn of that loop."""

    def __init__(self, host: str, secret: bytes, handle: Callable[[str, Message], None]) -> None:
        super().__init__(host, secret)
        self._handle = handle
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._listener.FD, self._deliver)
        self._watcher = self._loop.create_task(self._watch(), context=contextvars.Context())

    def send(self, peer: str, message: Message) -> None:
        if not self._unsent:
            self._loop.call_soon(self.flush)
        super().send(peer, message)

    def close(self) -> None:
        self._watcher.cancel()
        self._loop.remove_reader(self._listener.FD)
        self._unsent.clear()
        super().close()

    def _deliver(self) -> None:
        for sender, message in self.receive(timeout_s=0):
            try:
                self._handle(sender, message)
            except Exception:  # the other messages of this frame belong to other requests
                logger.exception("Failed to handle %s from %s", type(message).__name__, sender)

    async def _watch(self) -> None:
        while True:
            self._deliver()
            await asyncio.sleep(WATCH_PERIOD_S)
