"""The start-up's checks of `peer_all_reduce` and `overlap_all_reduce`, and what a replica does when one fails."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from glm_ray.config import parallel
from glm_ray.config.parallel import FastPaths
from glm_ray.config.settings import Settings
from glm_ray.distributed.exchanges import ExchangeStream
from glm_ray.distributed.group import Group
from glm_ray.ipc.fast_path_check import Check
from glm_ray.replica import startup
from glm_ray.replica.fast_path_checks import run_checks
from tests.support.checkpoints import random_prompt
from tests.support.comparison import CHUNK, assert_matches
from tests.support.deployment import Deployment, small
from tests.support.families import full_unless
from tests.support.server import is_alive

PEER, OVERLAP = FastPaths._fields
OVERLAPPED_TOKENS = 20


def deployment(model, tmp_path, **args):
    server = Deployment(tmp_path, small(model, tensor_parallel_size=2, mode="colocated") | args)
    (server.faults / "overlap-from").write_text(str(OVERLAPPED_TOKENS))
    return server


def want(monkeypatch, *names):
    """The CPU has no use for the first, and the tests' chunks are too short for the second."""
    monkeypatch.setattr(FastPaths, "wanted", lambda *_: FastPaths(**dict.fromkeys(names, True)))


def choices(server, role="decode"):
    [replica] = server.replicas(role)
    return [name for name in FastPaths._fields if replica[name]]


def assert_serves(server, model):
    prompt = random_prompt(2 * CHUNK + OVERLAPPED_TOKENS + 1)
    assert_matches(model, prompt, server.complete(prompt))


@pytest.mark.parametrize(
    ("args", "chunk_tokens", "expected"),
    [
        ({}, 12288, (True, True)),
        ({}, 12287, (True, False)),
        ({"device": "cpu"}, 12288, (False, True)),
        ({"tensor_parallel_size": 1}, 12288, (False, False)),
        ({PEER: False}, 12288, (False, True)),
        ({OVERLAP: False}, 12288, (True, False)),
    ],
)
def test_both_are_wanted_by_default_wherever_they_apply(args, chunk_tokens, expected):
    assert FastPaths.wanted(Settings.parse({"model": "m", "device": "cuda"} | args), chunk_tokens) == expected


@pytest.mark.parametrize(
    ("family", "args"),
    [
        full_unless(True, "glm_moe_dsa", {"context_parallel_size": 2, "speculative_tokens": 2}),
        full_unless(False, "glm5_next", {"speculative_tokens": 2, "mode": "disaggregated"}),
        full_unless(False, "glm4_moe", {"tensor_parallel_size": 4}),
    ],
    ids=str,
)
def test_overlapped_chunks_equal_transformers(checkpoint, tmp_path, monkeypatch, family, args):
    monkeypatch.setattr(parallel, "MIN_OVERLAPPED_TOKENS", OVERLAPPED_TOKENS)
    model = checkpoint(None, family, drafts=True)
    with deployment(model, tmp_path, **args) as server:
        assert choices(server) == [OVERLAP] and f"{OVERLAP} agrees with the plain all-reduce" in server.log
        assert_serves(server, model)
        assert (server.faults / "overlapped").exists()


@pytest.mark.parametrize(
    ("faults", "causes"),
    [
        full_unless(
            True,
            {f"{PEER}-0": "crash", f"{OVERLAP}-1": "wrong"},
            {PEER: "On rank 0: its process ended with Killed", OVERLAP: "its sums were wrong"},
        ),
        full_unless(False, {f"{PEER}-1": "wrong"}, {PEER: "On rank 1: its sums of 1 tokens were wrong"}),
        full_unless(False, {f"{PEER}-1": "quit"}, {PEER: "On rank 1: its process ended with status 0"}),
        full_unless(False, {f"{PEER}-1": "last bit"}, {PEER: "differed between ranks or runs"}),
        full_unless(False, {f"{PEER}-0": "wrong", f"{OVERLAP}-1": "crash"}, {PEER: "wrong", OVERLAP: "Killed"}),
    ],
    ids=str,
)
def test_a_fault_on_one_rank_turns_only_that_path_off_on_all(checkpoint, tmp_path, monkeypatch, faults, causes):
    want(monkeypatch, PEER, OVERLAP)
    server, started_s = deployment(checkpoint(), tmp_path), time.monotonic()
    for name, fault in faults.items():
        (server.faults / f"check-{name}").write_text(fault)
    with server:
        assert time.monotonic() - started_s < startup._CHECK_TIMEOUT_S
        for name, cause in causes.items():
            [line] = [line for line in server.log.splitlines() if f"{name} is off, because its check failed" in line]
            assert cause in line
        assert choices(server) == ([] if OVERLAP in causes else [OVERLAP])
        assert_serves(server, checkpoint())
        assert (server.faults / "overlapped").exists() == (OVERLAP not in causes)


@pytest.mark.parametrize(
    ("collective", "name"),
    [
        full_unless(collective == "gather_shares", collective, name)
        for collective, name in (
            ("gather_shares", "shares"),
            ("gather_rows", "rows"),
            ("all_gather", "contexts"),
            ("all_to_all", "queries"),
        )
    ],
)
def test_one_wrong_value_in_any_exchange_fails_the_check(tmp_path, monkeypatch, collective, name):
    monkeypatch.setenv("TEST_FAULTS", str(tmp_path))
    (tmp_path / f"check-{OVERLAP}-1").write_text(collective)

    def check(rank):
        asked = Check(OVERLAP, rank, 2, 2, 16, "float32", None, False, str(tmp_path / "meeting"), 60.0)
        return run_checks([asked], "tests.support.faulty_check")

    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(check, range(2)))[1] == {OVERLAP: f"its {name} were wrong"}


def test_a_collective_may_not_pass_an_exchange():
    group = Group(0, 2, joined=True, exchanges=ExchangeStream(torch.device("cpu")))
    group.exchanges.start(lambda: None)
    with pytest.raises(AssertionError, match="must first wait"):
        group.all_reduce(torch.zeros(4))


def test_a_check_that_hangs_on_one_rank_is_ended_in_time(checkpoint, tmp_path, monkeypatch):
    want(monkeypatch, OVERLAP)
    monkeypatch.setattr(startup, "_CHECK_TIMEOUT_S", 2.0)
    server = deployment(checkpoint(), tmp_path)
    (server.faults / f"check-{OVERLAP}-1").write_text("hang")
    with server:
        assert choices(server) == [] and "it had not ended after 2 s" in server.log
        assert not is_alive(int((server.faults / "hanging").read_text()))
        assert_serves(server, checkpoint())
