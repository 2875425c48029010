"""What is kept of a generating request for its end: its counts for /metrics, its line in the log, and its trace."""

import logging
import time
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.types import Scope

from glm_ray.api.client import EngineClient
from glm_ray.api.generation import Generation
from glm_ray.api.http.keys import caller_of
from glm_ray.api.http.request_ids import request_id_of
from glm_ray.api.http.tracing import Tracer
from glm_ray.api.protocols.reply import Usage
from glm_ray.api.timeline import Timeline
from glm_ray.errors import RequestError
from glm_ray.ipc.counters import KeyUsage, Outcome
from glm_ray.log import logger


class RequestRecord:
    """It holds no text of the request's but its id. Even an error's message is left out, since that may quote some."""

    def __init__(self, scope: Scope, client: EngineClient, tracer: Tracer | None) -> None:
        self.id, self.caller = request_id_of(scope), caller_of(scope)
        self.started_s = time.monotonic()  # when its body had come, or until then its headers
        self.timelines: list[Timeline] = []  # by choice
        self._scope, self._client, self._counters, self._tracer = scope, client, client.counters, tracer
        self._prompt_lens: list[int] = []
        self._choices_per_prompt = 1
        self._priority: int | None = None
        self._has_ended = False

    def begin(self, generation: Generation) -> None:
        self._choices_per_prompt = n = generation.n
        self._prompt_lens = [len(request.prompt) for request in generation.choices[::n]]
        self._priority = generation.choices[0].priority
        self.timelines = [Timeline() for _ in generation.choices]
        for timeline in self._of_each_prompt():
            timeline.payer = self.caller.name

    def complete(self, usage: Usage) -> None:
        counters = self._counters
        counters.add("requests")
        counters.add("prompt_tokens", usage.prompt_tokens)
        counters.add("cached_tokens", usage.cached_tokens)
        counters.add("generation_tokens", usage.output_tokens)
        counters.observe("request", time.monotonic() - self.started_s)
        counters.observe("request_prompt_tokens", usage.prompt_tokens)
        counters.observe("request_generation_tokens", usage.output_tokens)
        for timeline in self.timelines:
            counters.add("finished_choices", label=timeline.finish_reason or "")
        self._end("completed", usage)

    def cancel(self) -> None:
        self._counters.add("cancelled_requests")
        self._end("cancelled", self._usage_so_far())

    def fail(self, error: RequestError) -> None:
        self._counters.add("refusals", label=error.cause)
        self._end("failed", self._usage_so_far(), error)

    def _of_each_prompt(self) -> list[Timeline]:
        """As in `usage`, a prompt counts once, with its first choice."""
        return self.timelines[:: self._choices_per_prompt]

    def _usage_so_far(self) -> Usage:
        prompts = zip(self._prompt_lens, self._of_each_prompt(), strict=True)
        return Usage(
            prompt_tokens=sum(length for length, timeline in prompts if timeline.output_tokens),
            cached_tokens=sum(timeline.cached_tokens for timeline in self._of_each_prompt()),
            output_tokens=sum(timeline.output_tokens for timeline in self.timelines),
            joules=sum(timeline.joules for timeline in self.timelines),
        )

    def _end(self, outcome: Outcome, usage: Usage, error: RequestError | None = None) -> None:
        if self._has_ended:  # the reply's last bytes could not be sent
            return
        self._has_ended = True
        if self.caller.name:
            used = KeyUsage(1, usage.prompt_tokens, usage.cached_tokens, usage.output_tokens, usage.joules)
            self._counters.charge(self.caller.name, outcome, used)
        if not (self._tracer or logger.isEnabledFor(logging.INFO)):
            return
        summary = self._summary(outcome, usage, error, time.monotonic())
        logger.info("%s", msgspec.json.format(msgspec.json.encode(summary), indent=0).decode())
        if self._tracer:
            self._tracer.write(Headers(scope=self._scope), summary, self.timelines, self.started_s)
            self._client.unflushed_traces += 1

    def _summary(self, outcome: Outcome, usage: Usage, error: RequestError | None, now_s: float) -> dict[str, Any]:
        replica_ids: list[str] = []
        reasons: set[str] = set()
        first_tokens_s: list[float] = []
        longest_queued_s, replays, host_cached_tokens = 0.0, 0, 0
        for timeline in self.timelines:
            queued_s = 0.0
            for attempt in timeline.attempts:
                queued_s += attempt.queued_s(now_s)
                replica_ids += attempt.replica_ids.values()
            longest_queued_s = max(longest_queued_s, queued_s)
            replays += len(timeline.attempts[1:])
            if timeline.finish_reason:
                reasons.add(timeline.finish_reason)
            if timeline.first_token_s:
                first_tokens_s.append(timeline.first_token_s)
        for timeline in self._of_each_prompt():
            host_cached_tokens += timeline.host_cached_tokens
        return {
            "request_id": self.id,
            "route": self._scope["path"],
            "key_name": self.caller.name or None,
            "priority": self._priority,
            "outcome": outcome,
            "finish_reason": ",".join(sorted(reasons)) or None,
            "error_status": error.status if error else None,
            "error_cause": error.cause if error else None,
            "replicas": list(dict.fromkeys(replica_ids)),
            "choices": len(self.timelines),
            "prompt_tokens": sum(self._prompt_lens),
            "gpu_cached_tokens": usage.cached_tokens - host_cached_tokens,
            "host_cached_tokens": host_cached_tokens,
            "output_tokens": usage.output_tokens,
            "joules": round(usage.joules, 3),
            "queue_s": round(longest_queued_s, 4),
            "ttft_s": round(min(first_tokens_s) - self.started_s, 4) if first_tokens_s else None,
            "total_s": round(now_s - self.started_s, 4),
            "replays": replays,
        }
