"""Every rank but the first, in a replica of several stages. A step waits here until its activations have come."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Protocol

from glm_ray.ipc.messages import Message
from glm_ray.ipc.pipeline import ActivationPiece, Canvas, Propose
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.ipc.transport import Endpoint
from glm_ray.replica.follower import BaseFollower
from glm_ray.replica.host_copies import RankCopier
from glm_ray.replica.pipeline.activations import Inbox, send_share
from glm_ray.replica.pipeline.stages import LastStageRunner


class HandedOver(Protocol):
    """As `StageOutput` is."""

    @property
    def keep(self) -> Callable[[list[int]], None] | None: ...

    def own_share(self) -> bytes: ...


class _StageFollower(BaseFollower, ABC):
    """`previous` and `following` are the addresses of the same rank in the neighbouring stages."""

    def __init__(
        self, endpoint: Endpoint, leader: str, previous: str | None, following: str | None, copier: RankCopier | None
    ) -> None:
        super().__init__(endpoint, leader, copier)
        self._previous, self._neighbours, self._inbox = previous, (previous, following), Inbox()
        self._orders: deque[SchedulerOutput | Propose] = deque()

    @property
    def has_work(self) -> bool:
        if not self._orders:
            return False
        return not self._previous or isinstance(self._orders[0], Propose) or bool(self._inbox.shares)

    def turn(self, messages: list[tuple[str, Message]]) -> None:
        """Carries out one order at most, so that copies for the host cache wait for no more."""
        super().turn(messages)
        if self.has_work:
            self._carry_out(self._orders.popleft())

    def _handle(self, sender: str, message: Message) -> None:
        match message:
            case SchedulerOutput() | Propose() if sender == self._leader:
                self._orders.append(message)
            case ActivationPiece() if sender == self._previous:
                self._inbox.add(message)
            case PeerLost() if sender in self._neighbours:
                raise ConnectionError("lost contact with a neighbouring stage")
            case _:
                super()._handle(sender, message)

    @abstractmethod
    def _carry_out(self, order: SchedulerOutput | Propose) -> None: ...


class LastStageFollower(_StageFollower):
    def __init__(
        self, endpoint: Endpoint, leader: str, previous: str, runner: LastStageRunner, copier: RankCopier | None = None
    ) -> None:
        super().__init__(endpoint, leader, previous, None, copier)
        self._runner = runner

    def _carry_out(self, order: SchedulerOutput | Propose) -> None:
        if isinstance(order, Propose):
            self._runner.propose(order.step)
            return
        launched = self._runner.launch(order, self._inbox.shares.popleft())
        if order.processes_logits:
            launched.resample([])


class EarlyStageFollower(_StageFollower):
    def __init__(
        self,
        endpoint: Endpoint,
        leader: str,
        previous: str | None,
        following: str,
        launch: Callable[[SchedulerOutput, bytearray | None], HandedOver],
        copier: RankCopier | None = None,
    ) -> None:
        super().__init__(endpoint, leader, previous, following, copier)
        self._following, self._launch = following, launch
        self._unkept: deque[Callable[[list[int]], None]] = deque()  # of verify steps, the oldest first
        self._canvases: dict[int, bytes] = {}  # of the next step to arrive

    def _handle(self, sender: str, message: Message) -> None:
        if sender == self._leader and isinstance(message, Canvas):
            self._canvases[message.encode_index] = message.pixels
            return
        if sender == self._leader and isinstance(message, SchedulerOutput):
            for index, pixels in self._canvases.items():
                message.encodes[index] = message.encodes[index]._replace(canvas=pixels)
            self._canvases.clear()
        super()._handle(sender, message)

    def _carry_out(self, order: SchedulerOutput | Propose) -> None:
        assert isinstance(order, SchedulerOutput)
        for counts in order.kept:
            self._unkept.popleft()(counts)
        output = self._launch(order, self._inbox.shares.popleft() if self._previous else None)
        if output.keep:
            self._unkept.append(output.keep)
        send_share(self._endpoint, self._following, output.own_share())
