"""A request's trace, for OpenTelemetry. It is written when the request has ended, so no token waits for it."""

import time
from typing import Any

from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from starlette.datastructures import Headers

from glm_ray.api.timeline import Timeline
from glm_ray.version import VERSION

_MAX_TRACED_CHOICES = 16  # a request with hundreds would hold up the event loop, and fill the exporter's queue
_STANDARD_NAMES = {"prompt_tokens": "gen_ai.usage.input_tokens", "output_tokens": "gen_ai.usage.output_tokens"}


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol in ("", "http/protobuf"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, and not {protocol!r}.")


class OtlpTracer:
    """It has a provider of its own, so that Ray's tracing is neither turned on nor replaced."""

    def __init__(self, protocol: str) -> None:
        exporter = _exporter(protocol)
        ours = Resource.create({SERVICE_NAME: "glm-ray", SERVICE_VERSION: VERSION})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("glm_ray", VERSION)

    def write(self, headers: Headers, summary: dict[str, Any], timelines: list[Timeline], started_s: float) -> None:
        now_s, now_ns = time.monotonic(), time.time_ns()

        def unix_ns(monotonic_s: float) -> int:
            return now_ns - round((now_s - monotonic_s) * 1e9)

        named = {_STANDARD_NAMES.get(name, f"glm_ray.{name}"): value for name, value in summary.items()}
        root = self._tracer.start_span(
            f"POST {summary['route']}",
            extract(headers),
            SpanKind.SERVER,
            _present(named),
            start_time=unix_ns(started_s),
        )
        if not root.is_recording():
            return
        parent = set_span_in_context(root)
        for choice, timeline in enumerate(timelines[:_MAX_TRACED_CHOICES]):
            for number, attempt in enumerate(timeline.attempts):
                for phase in attempt.phases(now_s):
                    place = {"glm_ray.choice": choice, "glm_ray.attempt": number, "glm_ray.replica": phase.replica_id}
                    span = self._tracer.start_span(
                        phase.name, parent, attributes=_present(place), start_time=unix_ns(phase.started_s)
                    )
                    if phase.failure:
                        span.set_status(StatusCode.ERROR, phase.failure)
                    span.end(unix_ns(phase.ended_s))
        if (summary["error_status"] or 0) >= 500:
            root.set_status(StatusCode.ERROR, summary["error_cause"])
        root.end(now_ns)

    def flush(self) -> None:
        self._provider.force_flush()


def _present(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
