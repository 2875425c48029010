"""Every rank but the first. It takes orders from rank 0 alone. No torch."""

from collections.abc import Callable

from glm_ray.ipc.host_cache import HostLoad, HostProgress, HostStore
from glm_ray.ipc.messages import Message
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.ipc.transport import WATCH_PERIOD_S, Endpoint
from glm_ray.replica.base_engine import PAUSE_S, Launched
from glm_ray.replica.host_copies import RankCopier


class BaseFollower:
    """All but the steps, which differ in a replica of several stages."""

    def __init__(self, endpoint: Endpoint, leader: str, copier: RankCopier | None) -> None:
        self._endpoint, self._leader, self._copier = endpoint, leader, copier
        self._reported = HostProgress()

    @property
    def has_work(self) -> bool:
        """For which it needs no further message."""
        return False

    def run(self) -> None:
        while True:
            timeout_s = PAUSE_S if self._copier and self._copier.is_busy else WATCH_PERIOD_S
            self.turn(self._endpoint.receive(0 if self.has_work else timeout_s))

    def turn(self, messages: list[tuple[str, Message]]) -> None:
        for sender, message in messages:
            self._handle(sender, message)
        if self._copier and (progress := self._copier.progress()) != self._reported:
            self._reported = progress
            self._endpoint.send(self._leader, progress)
            self._endpoint.flush()

    def _handle(self, sender: str, message: Message) -> None:
        match message:
            case HostLoad() | HostStore() if sender == self._leader and self._copier:
                self._copier.start(message)
            case PeerLost() if sender == self._leader:
                raise ConnectionError("lost contact with rank 0")


class Follower(BaseFollower):
    def __init__(
        self,
        endpoint: Endpoint,
        leader: str,
        launch: Callable[[SchedulerOutput], Launched],
        copier: RankCopier | None = None,
    ) -> None:
        super().__init__(endpoint, leader, copier)
        self._launch = launch

    def _handle(self, sender: str, message: Message) -> None:
        if sender == self._leader and isinstance(message, SchedulerOutput):
            launched = self._launch(message)
            if message.processes_logits:
                launched.resample([])
        else:
            super()._handle(sender, message)
