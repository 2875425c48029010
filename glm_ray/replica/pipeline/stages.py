"""Rank 0's view of the stages: it sends steps into the first, and launches them on its own."""

from collections import deque
from typing import Protocol

from msgspec.structs import replace

from glm_ray.config.parallel import ParallelLayout
from glm_ray.ipc.messages import Message
from glm_ray.ipc.pipeline import Canvas, Propose
from glm_ray.ipc.scheduler_output import Drafts, SchedulerOutput
from glm_ray.ipc.transport import Endpoint
from glm_ray.replica.base_engine import Launched
from glm_ray.replica.pipeline.activations import Inbox


class LastStageRunner(Protocol):
    """As `ModelRunner` is."""

    def propose(self, step: SchedulerOutput) -> list[list[int]]: ...

    def launch(self, step: SchedulerOutput, share: bytearray | None = None) -> Launched: ...


class Stages:
    def __init__(
        self, endpoint: Endpoint, layout: ParallelLayout, addresses: list[str], runner: LastStageRunner
    ) -> None:
        """`addresses` are by rank."""
        self.count, self.inbox = layout.pipeline_parallel_size, Inbox()
        self._endpoint, self._runner = endpoint, runner
        self._beside = addresses[1 : layout.tensor_parallel_size]
        self._before = addresses[layout.tensor_parallel_size :]
        self._takes_pixels = addresses[layout.ranks_of(0)[0]]
        self._entered: deque[SchedulerOutput] = deque()  # and not launched here yet

    @property
    def has_arrived(self) -> bool:
        """Whether the oldest step has passed all earlier stages."""
        return bool(self.inbox.shares)

    def enter(self, step: SchedulerOutput) -> None:
        if step.proposal_depth:
            step = self._with_drafts(step)
        for index, encode in enumerate(step.encodes):
            if encode.canvas:
                self._endpoint.send(self._takes_pixels, Canvas(index, encode.canvas))
        step = step.without_pixels()
        for address in self._before:
            self._endpoint.send(address, step)
        self._endpoint.flush()
        self._entered.append(replace(step, encodes=[]))

    def launch(self) -> Launched:
        """The oldest step, once it `has_arrived`."""
        self._tell_own_stage(step := self._entered.popleft())
        return self._runner.launch(step, self.inbox.shares.popleft())

    def _with_drafts(self, step: SchedulerOutput) -> SchedulerOutput:
        """The draft layer is here, and the first stage needs its drafts. So they travel as if they had been copied.

        Proposing runs ahead of the steps that have entered, and needs the pages that those bring.
        """
        assert step.drafts is not None
        new_pages = [pages for entered in (*self._entered, step) for pages in entered.new_pages]
        proposal = replace(step, new_pages=new_pages, token_ids=[], encodes=[])
        self._tell_own_stage(Propose(proposal))
        copied = step.without_padding(self._runner.propose(proposal))
        return replace(step, drafts=Drafts(step.drafts.in_flight, copied))

    def _tell_own_stage(self, message: Message) -> None:
        for address in self._beside:
            self._endpoint.send(address, message)
        self._endpoint.flush()
