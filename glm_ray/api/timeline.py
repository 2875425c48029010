"""What has happened to one choice of a request, as its ingress has seen it. Times are by `time.monotonic`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from glm_ray.config.settings import Role

PhaseName = Literal["queue", "prefill", "transfer", "decode"]


class Phase(NamedTuple):
    name: PhaseName
    started_s: float
    ended_s: float
    replica_id: str | None
    failure: str | None  # that ended its attempt


@dataclass(slots=True)
class Attempt:
    starts_s: dict[PhaseName, float]  # of the phases that it has reached, in their order
    replica_ids: dict[Role, str] = field(default_factory=dict)
    ended_s: float | None = None
    failure: str | None = None

    def queued_s(self, now_s: float) -> float:
        asked_s, left_queue_s, *_ = *self.starts_s.values(), self.ended_s or now_s
        return left_queue_s - asked_s

    def phases(self, now_s: float) -> Iterator[Phase]:
        ids = self.replica_ids
        ends_s = [*self.starts_s.values(), self.ended_s or now_s][1:]
        for number, ((name, started_s), ended_s) in enumerate(zip(self.starts_s.items(), ends_s, strict=True), 1):
            role: Role = "prefill" if name == "prefill" and "prefill" in ids else "decode"
            failure = self.failure if number == len(ends_s) else None
            yield Phase(name, started_s, ended_s, None if name == "queue" else ids.get(role), failure)


@dataclass(slots=True)
class Timeline:
    # If it is cancelled before its first token, only its replica knows how much work that was. That counts it for this
    # key name.
    payer: str = ""
    attempts: list[Attempt] = field(default_factory=list)
    first_token_s: float | None = None
    output_tokens: int = 0
    # As the first token reported them: a replay also finds its own output cached.
    cached_tokens: int = 0
    host_cached_tokens: int = 0
    joules: float = 0.0
    finish_reason: str | None = None  # as its client is told
