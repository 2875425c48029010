"""One request, followed through the death of its replica."""

import os
import signal
from itertools import pairwise

import pytest

from tests.support import otlp
from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.deployment import Deployment, small

TRACE_ID, CALLERS_SPAN_ID = "12" * 16, "34" * 8


def test_a_request_that_is_replayed_after_a_killed_shard_is_one_line_and_one_trace(checkpoint, tmp_path, monkeypatch):
    with otlp.receiving() as receiver:
        for name, value in receiver.variables.items():
            monkeypatch.setenv(name, value)
        with Deployment(tmp_path, small(checkpoint()), child_processes=True) as server:
            [prefill], [victim] = server.replicas("prefill"), server.replicas("decode")
            server.http.headers.update({"x-request-id": "job-7", "traceparent": f"00-{TRACE_ID}-{CALLERS_SPAN_ID}-01"})
            (hold := server.faults / "hold-decode-0").write_text("50")
            stream = server.start_stream(random_prompt(40, "traced"), 20)
            wait_until(lambda: len(stream.token_ids) > 3, "some tokens")
            os.kill(victim["shard_pids"][0], signal.SIGKILL)
            hold.unlink()
            assert len(stream.result()[0]) == 20
            [replacement] = server.replicas("decode")
            [root] = wait_until(lambda: [span for span in receiver.spans if span.name.startswith("POST")], "the trace")

    [line] = server.request_lines()
    expected = {"request_id": "job-7", "outcome": "completed", "finish_reason": "length", "replays": 1}
    expected |= {"prompt_tokens": 40, "output_tokens": 20, "replicas": [prefill["id"], victim["id"], replacement["id"]]}
    assert line | expected == line and server.log.count("job-7") == 1
    assert 0 < line["ttft_s"] < line["total_s"] and 0.5 <= line["queue_s"] < line["total_s"]

    assert {span.trace_id.hex() for span in receiver.spans} == {TRACE_ID}
    assert (root.name, root.parent_span_id.hex()) == ("POST /v1/completions", CALLERS_SPAN_ID)
    assert (otlp.attributes(root)["glm_ray.request_id"], root.status.code) == ("job-7", root.status.STATUS_CODE_UNSET)
    phases = [span for span in receiver.spans if span is not root]
    assert [span.name for span in phases] == ["queue", "prefill", "transfer", "decode"] * 2
    assert {span.parent_span_id for span in phases} == {root.span_id}
    assert [otlp.attributes(span).get("glm_ray.replica") for span in phases] == [
        *(None, prefill["id"], victim["id"], victim["id"]),
        *(None, prefill["id"], replacement["id"], replacement["id"]),
    ]
    assert [span.status.message for span in phases] == [""] * 3 + ["its decode replica died"] + [""] * 4
    times_ns = [time_ns for span in phases for time_ns in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert all(one <= other for one, other in pairwise([root.start_time_unix_nano, *times_ns, root.end_time_unix_nano]))
    assert (root.end_time_unix_nano - root.start_time_unix_nano) / 1e9 == pytest.approx(line["total_s"], abs=0.2)
