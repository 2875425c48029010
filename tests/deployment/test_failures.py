"""Ranks that die, freeze or stall while requests are under way."""

import os
import shutil
import signal

import pytest

from tests.support.checkpoints import damaged_copy, random_prompt
from tests.support.client import wait_until
from tests.support.comparison import assert_matches, cached_tokens
from tests.support.deployment import Deployment, small
from tests.support.server import is_alive

SILENCE_TIMEOUT_S = 3  # shorter than the product's, which would only make these tests wait
SEEDED = {"temperature": 1.0, "seed": 7}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint()


def shard_pids(server):
    return [replica["shard_pids"] for replica in server.replicas()]


class TestTwoRanksInEachPool:
    @pytest.fixture(scope="class")
    @staticmethod
    def shared_server(model, tmp_path_factory):
        args = small(model, tensor_parallel_size=2)
        with Deployment(tmp_path_factory.mktemp("server"), args, silence_timeout_s=SILENCE_TIMEOUT_S) as server:
            yield server

    @pytest.fixture
    def server(self, shared_server):
        yield shared_server
        shared_server.recover()

    def test_a_step_that_is_longer_than_the_silence_of_a_dead_rank_kills_nothing(self, server, model):
        pids, prompt = shard_pids(server), random_prompt(9, "long step")
        (server.faults / "slow-prefill-1").write_text(str(2 * SILENCE_TIMEOUT_S))
        assert_matches(model, prompt, server.complete(prompt))
        assert shard_pids(server) == pids

    @pytest.mark.parametrize(
        ("role", "rank", "ending"),
        [
            ("decode", 1, signal.SIGSTOP),
            ("prefill", 0, signal.SIGKILL),
            pytest.param("decode", 0, signal.SIGSTOP, marks=pytest.mark.full),
            pytest.param("decode", 1, signal.SIGKILL, marks=pytest.mark.full),
            pytest.param("prefill", 1, signal.SIGSTOP, marks=pytest.mark.full),
        ],
    )
    def test_streams_outlive_a_dead_or_frozen_rank_and_equal_undisturbed_ones(self, server, model, role, rank, ending):
        other_role = {"prefill": "decode", "decode": "prefill"}[role]
        [victim], [other] = server.replicas(role), server.replicas(other_role)
        (hold := server.faults / f"hold-{role}-{rank}").write_text("60" if role == "prefill" else "90")
        prompt, replays = random_prompt(70, f"{role} {rank}"), server.counter("replays")
        streams = seeded, greedy = [server.start_stream(prompt, 40, **fields) for fields in (SEEDED, {})]
        wait_until(lambda: server.replicas("decode")[0]["kv_tokens_reserved"] == 112 + 64, "both to be admitted")
        if role == "decode":
            wait_until(lambda: any(len(stream.token_ids) > 10 for stream in streams), "some tokens to be sent")

        with server.replacing_no_replica():
            os.kill(victim["shard_pids"][rank], ending)
            hold.unlink()
            wait_until(lambda: server.counter("replays") >= replays + 2, "both to be replayed")
            server.wait_not_ready()
            newcomer = server.start_stream([1, 2, 3])
            wait_until(lambda: server.status()["queued"] == 3, "all three to wait for the replacement")
            wait_until(lambda: not any(map(is_alive, victim["shard_pids"])), "all of its ranks to be killed")
        model.assert_greedy([1, 2, 3], *newcomer.result())
        model.assert_greedy(prompt, *greedy.result())
        assert seeded.result()[0] == server.streamed(prompt, 40, **SEEDED)[0] != greedy.token_ids
        assert len(greedy.token_ids) == len(seeded.token_ids) == 40

        assert server.replicas(other_role)[0]["shard_pids"] == other["shard_pids"]
        prompt = random_prompt(50, f"after {role} {rank}")
        for cached in (0, 48):
            reply = server.complete(prompt)
            assert_matches(model, prompt, reply)
            assert cached_tokens(reply) == cached


def test_a_stalled_rank_is_replaced_and_its_stream_goes_on(model, tmp_path):
    with Deployment(tmp_path, small(model, mode="colocated", step_timeout_s=4), child_processes=True) as server:
        (hold := server.faults / "hold-decode-0").write_text("20")
        with server.replacing_no_replica():
            stream = server.start_stream([1, 2, 3], 30)
            server.wait_not_ready()
            hold.unlink()
        model.assert_greedy([1, 2, 3], *stream.result())
        assert "has not ended in step_timeout_s" in server.log and "Replaying" in server.log


def test_logits_that_are_not_finite_fail_only_their_own_request(model, tmp_path):
    folder = damaged_copy(model.folder, tmp_path, "embed_tokens.weight", (298, 0))
    with Deployment(tmp_path, small(model, mode="colocated") | {"model": str(folder)}) as server:
        refusal = server.http.post("/v1/completions", json=server.body([1, 298, 3]))
        assert refusal.status_code == 500 and "not finite" in refusal.json()["error"]["message"]
        counted = 'glm_ray_refusals_total{cause="non_finite_logits"} 1.0'
        wait_until(lambda: counted in server.http.get("/metrics").text, "the count")
        assert_matches(model, [1, 2, 3], server.complete([1, 2, 3]))


def test_a_replacement_needs_the_first_replicas_weights(model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    changed = damaged_copy(model.folder, tmp_path, "embed_tokens.weight", (298, 0), value=1.0)
    with Deployment(tmp_path, small(model, mode="colocated") | {"model": str(folder)}, child_processes=True) as server:
        shutil.copytree(changed, folder, dirs_exist_ok=True)
        os.kill(server.replicas()[0]["shard_pids"][0], signal.SIGKILL)
        server.wait_not_ready()  # the refusal can come before Admission has noticed the death
        wait_until(lambda: "differ from those that this deployment's first" in server.log, "the refusal")
        assert server.replicas() == []
        waiting = server.start_stream([1, 2, 3])
        shutil.copytree(model.folder, folder, dirs_exist_ok=True)
        model.assert_greedy([1, 2, 3], *waiting.result())
