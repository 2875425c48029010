"""A decode rank's transfer thread. It answers each Pull with one Pulled, and never delays a step. No torch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from glm_ray.ipc.kv_transfer import Forget, Lease, Pull, Pulled
from glm_ray.ipc.messages import Message
from glm_ray.ipc.transport import Endpoint

_POLL_PERIOD_S = 0.0002


class Reader(Protocol):
    """Reads another process's memory without that process's help. A read that fails raises."""

    lease_cells: np.ndarray  # local words, into which leases are read

    def start_read(self, pull: Pull) -> Any: ...

    def start_lease_read(self, lease: Lease, cell: int) -> Any: ...

    def is_done(self, handle: Any) -> bool: ...

    def forget(self, agent_name: str) -> None: ...


class _Stage(Enum):
    """A transfer first reads the pages, and then the lease that they were read under."""

    NOT_STARTED = auto()
    READING_PAGES = auto()
    AWAITING_CELL = auto()
    READING_LEASE = auto()


@dataclass
class _Transfer:
    pull: Pull
    leader: str
    deadline_s: float
    stage: _Stage = _Stage.NOT_STARTED
    handle: Any = None  # of the read in flight
    cell: int | None = None  # where the lease's word lands


class KVConnector:
    def __init__(
        self, reader: Reader, endpoint: Endpoint, timeout_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._reader, self._endpoint, self._timeout_s, self._clock = reader, endpoint, timeout_s, clock
        self._transfers: list[_Transfer] = []
        self._free_cells = list(range(len(reader.lease_cells)))
        self._forgotten: set[str] = set()  # agents to drop as soon as no transfer needs them

    def run(self) -> None:
        while True:
            self.turn(self._endpoint.receive(0) if self._transfers else self._endpoint.receive())
            if self._transfers:
                time.sleep(_POLL_PERIOD_S)

    def turn(self, messages: list[tuple[str, Message]]) -> None:
        for leader, message in messages:
            if isinstance(message, Pull):
                self._transfers.append(_Transfer(message, leader, self._clock() + self._timeout_s))
            elif isinstance(message, Forget):
                self._forgotten.add(message.agent_name)
        self._transfers = [transfer for transfer in self._transfers if not self._settle(transfer)]
        if self._forgotten:
            in_use = {name for transfer in self._transfers for name in _agent_names(transfer.pull)}
            for agent_name in self._forgotten - in_use:
                self._reader.forget(agent_name)
            self._forgotten &= in_use
        self._endpoint.flush()

    def _settle(self, transfer: _Transfer) -> bool:
        """Takes the transfer as far as it can go. True once it has been answered."""
        pull = transfer.pull
        try:
            answer = self._advance(transfer)
        except Exception as error:  # NIXL's errors share no base class
            self._forgotten |= _agent_names(pull)  # so that the next pull connects afresh
            answer = Pulled(pull.request_id, str(error))
        if answer is None:
            if self._clock() > transfer.deadline_s:
                # It might still write at any time, so its pages could never be used again. The replica must end.
                raise TimeoutError(f"a KV transfer neither finished nor failed in {self._timeout_s:g} s")
            return False
        if transfer.cell is not None:
            self._free_cells.append(transfer.cell)
        self._endpoint.send(transfer.leader, answer)
        return True

    def _advance(self, transfer: _Transfer) -> Pulled | None:
        pull, reader = transfer.pull, self._reader
        if transfer.stage is _Stage.NOT_STARTED:
            transfer.stage, transfer.handle = _Stage.READING_PAGES, reader.start_read(pull)
        if transfer.stage is _Stage.READING_PAGES:
            if not reader.is_done(transfer.handle):
                return None
            transfer.stage = _Stage.AWAITING_CELL
        if pull.lease is None:
            return Pulled(pull.request_id, None)
        if transfer.stage is _Stage.AWAITING_CELL:
            if not self._free_cells:
                return None
            transfer.cell = self._free_cells.pop()
            transfer.stage, transfer.handle = _Stage.READING_LEASE, reader.start_lease_read(pull.lease, transfer.cell)
        if not reader.is_done(transfer.handle):
            return None
        was_held = reader.lease_cells[transfer.cell] == pull.lease.number
        return Pulled(pull.request_id, None if was_held else "prefill lost contact, and took its pages back")


def _agent_names(pull: Pull) -> set[str]:
    if pull.lease:
        return {pull.source.agent_name, pull.lease.holder.agent_name}
    return {pull.source.agent_name}
