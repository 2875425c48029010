"""Every rank but the first. It takes orders from rank 0 alone. No torch."""

from collections.abc import Callable

from glm_ray.ipc.host_cache import HostLoad, HostProgress, HostStore
from glm_ray.ipc.messages import Message
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.ipc.transport import Endpoint
from glm_ray.replica.engine import PAUSE_S, Launched
from glm_ray.replica.host_copies import RankCopier


class Follower:
    def __init__(
        self,
        endpoint: Endpoint,
        leader: str,
        launch: Callable[[SchedulerOutput], Launched],
        copier: RankCopier | None = None,
    ) -> None:
        self._endpoint, self._leader, self._launch, self._copier = endpoint, leader, launch, copier
        self._reported = HostProgress()

    def run(self) -> None:
        while True:
            is_copying = self._copier and self._copier.is_busy
            self.turn(self._endpoint.receive(PAUSE_S) if is_copying else self._endpoint.receive())

    def turn(self, messages: list[tuple[str, Message]]) -> None:
        for sender, message in messages:
            if sender == self._leader:
                self._obey(message)
        if self._copier and (progress := self._copier.progress()) != self._reported:
            self._reported = progress
            self._endpoint.send(self._leader, progress)
            self._endpoint.flush()

    def _obey(self, message: Message) -> None:
        match message:
            case SchedulerOutput():
                launched = self._launch(message)
                if message.processes_logits:
                    launched.resample([])
            case HostLoad() | HostStore() if self._copier:
                self._copier.start(message)
            case PeerLost():
                raise ConnectionError("lost contact with rank 0")
