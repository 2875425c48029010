"""The `OTEL_*` variables, and what is exported."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from msgspec.structs import replace
from starlette.testclient import TestClient

from glm_ray.api.http import tracing
from glm_ray.api.http.routes import create_app
from glm_ray.ipc.admission import OpenRequests
from tests.api.helpers import CHAT
from tests.support import otlp
from tests.support.client import wait_until
from tests.support.server import ROOT

BODY = {"messages": [{"role": "user", "content": "private words"}], "max_tokens": 3}


@pytest.fixture
def receiver(request, monkeypatch):
    with otlp.receiving(getattr(request, "param", "http/protobuf")) as receiver:
        for name, value in (receiver.variables | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}).items():
            monkeypatch.setenv(name, value)
        yield receiver


def serve_one(api, headers=None, **fields):
    """Spans leave only because the application stops."""
    with TestClient(create_app(api.model, api.client, None)) as http:
        return http.post(CHAT, json=BODY | fields, headers=headers)


# gRPC's threads would be in the way of the tests that fork.
@pytest.mark.parametrize("receiver", ["http/protobuf", pytest.param("grpc", marks=pytest.mark.full)], indirect=True)
def test_each_choice_has_its_phases_and_no_text_is_exported(api, receiver):
    usage = serve_one(api, n=2).json()["usage"]
    *phases, root = receiver.spans
    assert [(otlp.attributes(span)["glm_ray.choice"], span.name) for span in phases] == [
        (choice, name) for choice in (0, 1) for name in ("queue", "prefill", "decode")
    ]
    assert otlp.attributes(root)["gen_ai.usage.output_tokens"] == usage["completion_tokens"] == 6
    assert receiver.resource["service.name"] == "glm-ray" and not root.parent_span_id
    assert "private" not in str(receiver.spans)


def test_an_ingress_confirms_a_drain_only_when_its_spans_have_left(api, receiver):
    def is_confirmed():
        api.client.report()
        return any(isinstance(message, OpenRequests) and message.draining for message in api.sent)

    with TestClient(create_app(api.model, api.client, None)) as http:
        assert http.post(CHAT, json=BODY).is_success and not receiver.spans
        api.client.capacity = replace(api.client.capacity, draining=True)
        wait_until(is_confirmed, "the confirmation", 10)
        assert len(receiver.spans) == 4


def test_the_service_can_be_named(api, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "glm-staging")
    serve_one(api)
    assert receiver.resource["service.name"] == "glm-staging"


@pytest.mark.parametrize(("traceparent", "num_spans"), [(f"00-{'1' * 32}-{'2' * 16}-00", 0), ("nonsense", 4)])
def test_the_caller_decides_on_sampling_unless_its_header_is_broken(api, receiver, traceparent, num_spans):
    assert serve_one(api, {"traceparent": traceparent}).is_success and len(receiver.spans) == num_spans


def test_only_a_fault_of_the_servers_is_an_error(api, receiver):
    api.script = [None]
    assert [serve_one(api, top_p=7).status_code, serve_one(api).status_code] == [400, 503]
    assert [span.status.message for span in receiver.spans if span.name == f"POST {CHAT}"] == ["", "replays_exhausted"]


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_TRACES_EXPORTER", "zipkin", "must be otlp"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "must be http/protobuf or grpc"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
    ],
)
def test_variables_that_turn_it_off_or_cannot_be_followed(receiver, monkeypatch, name, value, warning):
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(tracing, "logger", logger := Mock())
    assert tracing.tracer_from_environment() is None
    assert warning in str(logger.warning.call_args) if warning else not logger.warning.called


def test_without_the_extra_it_serves_and_says_what_to_install(api, receiver, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http", None)
    monkeypatch.setattr(tracing, "logger", logger := Mock())
    assert serve_one(api).is_success and "glm-ray[otel]" in str(logger.warning.call_args)


def test_off_it_loads_nothing():
    code = "import sys; from glm_ray.api.http.routes import *; "
    code += "print(tracer_from_environment(), 'opentelemetry' in sys.modules)"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=variables, text=True) == "None False\n"
