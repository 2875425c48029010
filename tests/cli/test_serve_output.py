import os

import pytest
from rich.console import Console

from glm_ray.cli.serve import log_file, progress


@pytest.mark.timeout(20)
def test_a_pipe_that_nobody_reads_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(progress, "_READER_TIMEOUT_S", 0.2)
    reading, writing = os.pipe()
    with open(writing, "w") as output, open(reading, "rb", buffering=0) as reader:
        display = progress.ProgressDisplay(Console(file=output))
        for _ in range(500):
            display.say("x" * 600)
        assert set(reader.read(2**20).splitlines()) == {b"x" * 600}
        display.say("again")
        assert reader.read(99) == b"again\n"


def test_the_log_is_bounded_and_every_line_is_still_read(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "_MAX_BYTES", 100)
    log, lines = log_file.LogFile(tmp_path / "log"), []
    for number in range(100):
        log.writer.write(f"line {number}\n".encode())
        lines += log.new_lines()
    log.close()
    assert lines == [f"line {number}" for number in range(100)]
    kept = (tmp_path / "log.1").read_text().splitlines() + log.path.read_text().splitlines()
    assert 10 < len(kept) < 30 and kept == lines[-len(kept) :]


def test_a_callers_header_can_not_pose_as_a_requests_line():
    request, ingress = '{"request_id": "a"}', "(ServeReplica:glm-ray:Ingress pid=1) INFO 2027-01-01 00:00:00 app id"
    assert log_file.request_in(f"{ingress} a -- {request}") == request
    assert log_file.request_in(f"{ingress} x -- {request} -- Replaying") is None
    assert log_file.request_in(f"(ProxyActor pid=1) INFO proxy -- Client for request x -- {request}") is None
