"""A replica in child processes, behind the methods of `Engine`. `LLM` uses it for more than one rank."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from glm_ray.config.settings import Settings
from glm_ray.ipc.admission import Refusal, ReplicaReport
from glm_ray.ipc.images import Pixels, WantPixels
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.requests import Abort, Failed, Request, Submit, Token
from glm_ray.ipc.transport import Endpoint, new_secret
from glm_ray.replica.executor import LOOPBACK, RankError
from glm_ray.replica.process_executor import ProcessExecutor
from glm_ray.replica.rank import Rank
from glm_ray.replica.replica import Replica
from glm_ray.replica.threads import in_daemon_thread

_CAUSE_WAIT_S = 5.0  # a broken link is noticed a little before the replica knows why


class PatientRank(Rank):
    """Its parent is the user's program, which Ctrl-Z or a debugger may pause. That still notices a frozen rank."""

    waits_for_silent_peers = True


class ChildEngine:
    """The replica is supervised on a thread of its own, and the caller's thread talks to its rank 0."""

    def __init__(
        self, settings: Settings, report_progress: Callable[[str], None], rank_class: type[Rank] = PatientRank
    ) -> None:
        self._rank_class = rank_class
        self.refused: list[Refusal] = []
        self.wanted_pixels: list[WantPixels] = []
        self._secret, self._owner_pid = new_secret(), os.getpid()
        self._endpoint = Endpoint(LOOPBACK, self._secret)
        self._started, self._failure, self._closing = Future[ReplicaReport](), Future[RankError](), Future[None]()
        self._supervisor = in_daemon_thread(asyncio.run, self._supervise(settings, report_progress))
        try:
            report = self._started.result()
        except BaseException:
            self.close()
            raise
        self._leader, self.max_model_len = report.address, report.limits.max_model_len

    def add(self, request: Request) -> None:
        self._endpoint.send(self._leader, Submit(request))

    def abort(self, request_id: str) -> None:
        self._endpoint.send(self._leader, Abort(request_id))
        self._endpoint.flush()

    def supply(self, pixels: Pixels) -> None:
        self._endpoint.send(self._leader, pixels)

    def step(self) -> list[Token]:
        """The tokens that have come, after a brief wait if there are none. Raises RankError if the replica is gone."""
        if self._failure.done():
            raise self._failure.result()
        self._endpoint.flush()
        tokens = []
        for _, message in self._endpoint.receive():
            match message:
                case Token():
                    tokens.append(message)
                case Refusal():
                    self.refused.append(message)
                case WantPixels():
                    self.wanted_pixels.append(message)
                case Failed(request_id, reason):
                    self.refused.append(Refusal(request_id, 500, reason))
                case PeerLost():
                    with suppress(TimeoutError):
                        raise self._failure.result(_CAUSE_WAIT_S)
                    raise RankError("Rank 0 no longer answers.")
        return tokens

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return  # a fork of the program is exiting, and has neither the supervising thread nor the ranks
        self._closing.set_result(None)
        self._supervisor.result()
        self._endpoint.close()

    async def _supervise(self, settings: Settings, report_progress: Callable[[str], None]) -> None:
        living = asyncio.ensure_future(self._start_and_live(settings, report_progress))
        await asyncio.wrap_future(self._closing)
        living.cancel()
        await asyncio.wait([living])

    async def _start_and_live(self, settings: Settings, report_progress: Callable[[str], None]) -> None:
        try:
            executor = ProcessExecutor(settings, "decode", self._secret, self._rank_class)
            replica = Replica("LLM", settings, "decode", executor, LOOPBACK, self._secret, self._failure.set_result)
            await replica.start(on_progress=report_progress, controls_power=False)
        except Exception as error:
            self._started.set_exception(error)
            return
        self._started.set_result(replica.report)
        try:
            await asyncio.Event().wait()
        finally:
            replica.stop()
