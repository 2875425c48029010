"""A decode rank's transfer thread. It answers each Pull or Reshard with one Pulled, and never delays a step. No torch.

What other ranks need of its reads, it has them pull from it, and it answers only when they have. Such a Pull goes
straight into their pools and needs no staging buffer, so ranks that wait for each other can't deadlock.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from glm_ray.ipc.kv_transfer import Forget, Lease, Pull, Pulled, Reshard
from glm_ray.ipc.messages import Message
from glm_ray.ipc.transport import Endpoint
from glm_ray.kv_transfer import pieces
from glm_ray.kv_transfer.pieces import Piece

_POLL_PERIOD_S = 0.0002

# Yields whenever it must wait. Returns why it failed, or None, but only when nothing that it started still writes.
_Work = Generator[None, None, str | None]


class Resharder(Protocol):
    buffer_starts: list[int]
    buffer_bytes: int

    def start_resharding(self, piece: Piece, buffer_start: int) -> Any: ...

    def is_done(self, event: Any) -> bool: ...


class Reader(Protocol):
    """Reads another process's memory without that process's help. A read that fails raises."""

    lease_cells: np.ndarray  # local words, into which leases are read

    @property
    def staging(self) -> Resharder | None: ...

    def start_read(self, pull: Pull) -> Any: ...

    def start_lease_read(self, lease: Lease, cell: int) -> Any: ...

    def is_done(self, handle: Any) -> bool: ...

    def forget(self, agent_name: str) -> None: ...


class _Lender:
    """Lends buffers or cells to transfers in the order in which they ask."""

    def __init__(self, items: Iterable[int]) -> None:
        self._free = list(items)
        self._line: deque[object] = deque()

    def borrow(self) -> Generator[None, None, int]:
        self._line.append(place := object())
        while not self._free or self._line[0] is not place:
            yield
        self._line.popleft()
        return self._free.pop()

    def take_back(self, item: int) -> None:
        self._free.append(item)


class _Transfer(NamedTuple):
    work: Iterator[None]
    agent_names: set[str]  # that it reads from


class KVConnector:
    def __init__(
        self, reader: Reader, endpoint: Endpoint, timeout_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._reader, self._endpoint, self._timeout_s, self._clock = reader, endpoint, timeout_s, clock
        self._transfers: list[_Transfer] = []
        self._cells = _Lender(range(len(reader.lease_cells)))
        self._buffers = _Lender(reader.staging.buffer_starts if reader.staging else [])
        self._tickets = itertools.count()
        self._answers: dict[int, Pulled] = {}  # from other ranks, by ticket
        self._forgotten: set[str] = set()  # agents to drop as soon as no transfer needs them

    def run(self) -> None:
        while True:
            self.turn(self._endpoint.receive(0) if self._transfers else self._endpoint.receive())
            if self._transfers:
                time.sleep(_POLL_PERIOD_S)

    def turn(self, messages: list[tuple[str, Message]]) -> None:
        for sender, message in messages:
            if isinstance(message, Pull | Reshard):
                self._transfers.append(_Transfer(self._answer(sender, message), _agent_names(message)))
            elif isinstance(message, Pulled):
                self._answers[message.ticket] = message
            elif isinstance(message, Forget):
                self._forgotten.add(message.agent_name)
        self._transfers = [transfer for transfer in self._transfers if next(transfer.work, "ended") is None]
        if self._forgotten:
            in_use = {name for transfer in self._transfers for name in transfer.agent_names}
            for agent_name in self._forgotten - in_use:
                self._reader.forget(agent_name)
            self._forgotten &= in_use
        self._endpoint.flush()

    def _answer(self, sender: str, order: Pull | Reshard) -> Iterator[None]:
        error = yield from self._pull(order) if isinstance(order, Pull) else self._reshard(order)
        if error is None and order.lease:
            error = yield from self._check(order.lease)
        self._endpoint.send(sender, Pulled(order.request_id, error, order.ticket if isinstance(order, Pull) else 0))

    def _pull(self, pull: Pull) -> _Work:
        error = yield from self._read([pull])
        if error is not None or not pull.pass_on:
            return error
        strip = pull.strip
        if strip:
            strip = strip._replace(remote_pool=strip.local_pool, remote_offset=strip.local_offset)
        onward = Pull(pull.request_id, pull.pass_on.source, pull.local_rows, pull.local_rows, strip)
        return (yield from self._pass_on([(connector, onward) for connector in pull.pass_on.connectors]))

    def _reshard(self, order: Reshard) -> _Work:
        """It queues again for each piece, so a long prompt holds no short one up."""
        if not (staging := self._reader.staging):
            return "the pools' layouts differ, though neither `prefill` nor `decode` sets anything"
        if pieces.layer_bytes(order) > staging.buffer_bytes:
            return "one layer of a page is too large to reshard. Lower page_size, or give both pools one layout"
        for part in pieces.cut(order, staging.buffer_bytes):
            buffer_start = yield from self._buffers.borrow()
            piece = Piece(part, buffer_start)
            error = yield from self._read(piece.reads())
            if error is None:
                yield from self._until(partial(staging.is_done, staging.start_resharding(piece, buffer_start)))
                error = yield from self._pass_on(piece.passes())
            self._buffers.take_back(buffer_start)
            if error is not None:
                return error
        return None

    def _check(self, lease: Lease) -> _Work:
        cell = yield from self._cells.borrow()
        error = yield from self._complete(
            [partial(self._reader.start_lease_read, lease, cell)], [lease.holder.agent_name]
        )
        if error is None and self._reader.lease_cells[cell] != lease.number:
            error = "prefill lost contact, and took its pages back"
        self._cells.take_back(cell)
        return error

    def _pass_on(self, pulls: list[tuple[str, Pull]]) -> _Work:
        tickets = [next(self._tickets) for _ in pulls]
        for ticket, (connector, pull) in zip(tickets, pulls, strict=True):
            self._endpoint.send(connector, replace(pull, ticket=ticket))
        yield from self._until(lambda: all(ticket in self._answers for ticket in tickets))
        errors = [self._answers.pop(ticket).error for ticket in tickets]
        return next((error for error in errors if error is not None), None)

    def _read(self, pulls: list[Pull]) -> _Work:
        starts = [partial(self._reader.start_read, pull) for pull in pulls]
        return self._complete(starts, [pull.source.agent_name for pull in pulls])

    def _complete(self, starts: Iterable[Callable[[], Any]], agent_names: list[str]) -> _Work:
        """Starts some reads, and waits for all of them, even if one fails."""
        handles, errors = [], []
        for start in starts:
            try:
                handles.append(start())
            except Exception as error:  # NIXL's errors share no base class
                errors.append(str(error))

        def has_ended(handle: Any) -> bool:
            try:
                return self._reader.is_done(handle)
            except Exception as error:
                errors.append(str(error))
                return True

        def have_all_ended() -> bool:
            handles[:] = [handle for handle in handles if not has_ended(handle)]
            return not handles

        yield from self._until(have_all_ended)
        if not errors:
            return None
        self._forgotten.update(agent_names)  # so that the next pull connects afresh
        return errors[0]

    def _until(self, has_ended: Callable[[], bool]) -> Iterator[None]:
        deadline_s = self._clock() + self._timeout_s
        while not has_ended():
            if self._clock() > deadline_s:
                # It might still write at any time, so its pages could never be used again. The replica must end.
                raise TimeoutError(f"a KV transfer neither finished nor failed in {self._timeout_s:g} s")
            yield


def _agent_names(order: Pull | Reshard) -> set[str]:
    sources = [order.source] if isinstance(order, Pull) else [shard.source for shard in order.inputs]
    return {source.agent_name for source in sources + ([order.lease.holder] if order.lease else [])}
