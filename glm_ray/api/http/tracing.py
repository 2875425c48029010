"""Starts and ends tracing. Unless the standard `OTEL_*` variables ask for it, nothing of OpenTelemetry's is loaded."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol

from starlette.datastructures import Headers

from glm_ray.api.client import EngineClient
from glm_ray.api.timeline import Timeline
from glm_ray.log import logger

_DRAIN_POLL_PERIOD_S = 0.1


class Tracer(Protocol):
    def write(self, headers: Headers, summary: dict[str, Any], timelines: list[Timeline], started_s: float) -> None:
        """`summary` is the request's line in the log."""

    def flush(self) -> None:
        """Waits until all that was written has been exported, or has failed to be."""


@asynccontextmanager
async def flushing_at_the_end(tracer: Tracer | None, client: EngineClient) -> AsyncIterator[None]:
    """Spans leave in batches, and a private cluster is killed as soon as it has drained. So a drain waits for them."""
    if tracer is None:
        yield
        return

    async def flush_while_draining() -> None:
        while True:
            await asyncio.sleep(_DRAIN_POLL_PERIOD_S)
            if client.capacity.draining and (num_traces := client.unflushed_traces):
                await asyncio.to_thread(tracer.flush)
                client.unflushed_traces -= num_traces

    flushing = asyncio.create_task(flush_while_draining())
    try:
        yield
    finally:
        flushing.cancel()
        await asyncio.to_thread(tracer.flush)


def _variable(*names: str) -> str:
    """The first that is set. An empty one counts as unset."""
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in names)), "")


def tracer_from_environment() -> Tracer | None:
    """A cluster may set the variables for all of its programs, so what can't be followed is only a warning."""
    exporters = {name.strip() for name in _variable("OTEL_TRACES_EXPORTER").split(",")} - {""}
    has_endpoint = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    if _variable("OTEL_SDK_DISABLED") == "true" or "none" in exporters or not (exporters or has_endpoint):
        return None
    if exporters and "otlp" not in exporters:
        logger.warning("No traces are exported: OTEL_TRACES_EXPORTER must be otlp.")
        return None
    try:
        from glm_ray.api.http.spans import OtlpTracer

        return OtlpTracer(_variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"))
    except ImportError as error:
        logger.warning("No traces are exported: %s. Install the extra `glm-ray[otel]` on every node.", error)
    except ValueError as error:
        logger.warning("No traces are exported: %s", error)
    return None
