"""Pools with several replicas, with one that leaves, and with none."""

from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import assert_matches
from tests.support.deployment import Deployment, small


def test_a_leaving_replica_finishes_its_streams_and_takes_no_more(checkpoint, tmp_path):
    model, prompts = checkpoint(), [random_prompt(30, seed) for seed in range(3)]

    def running():
        return {replica["id"]: replica["running"] for replica in server.replicas("decode")}

    with Deployment(tmp_path, small(model), replicas={"prefill": 2, "decode": 2}) as server:
        (hold := server.faults / "hold-decode-0").write_text("40")
        streams = [server.start_stream(prompt, 25) for prompt in prompts[:2]]
        wait_until(lambda: list(running().values()) == [1, 1], "a stream on each decode replica")

        leaving = [server.replicas(role)[0]["id"] for role in ("prefill", "decode")]
        for replica_id in leaving:
            server.drain(replica_id)
        wait_until(lambda: len(server.replicas("prefill")) == 1, "the idle one to leave")
        wait_until(lambda: any(replica["draining"] for replica in server.replicas("decode")), "the other to drain")
        streams.append(server.start_stream(prompts[2], 25))
        wait_until(lambda: streams[2].token_ids, "a third stream")
        reserved = {replica["draining"]: replica["kv_tokens_reserved"] for replica in server.replicas("decode")}
        assert reserved == {True: 64, False: 128}

        hold.unlink()
        for prompt, stream in zip(prompts, streams, strict=True):
            model.assert_greedy(prompt, *stream.result())
        wait_until(lambda: leaving[1] not in running(), "the drained one to leave")
        assert "Replaying" not in server.log
        server.wait_idle()


def test_prefill_alone_serves_one_token(checkpoint, tmp_path):
    with Deployment(tmp_path, small(checkpoint()), replicas={"prefill": 1, "decode": 0}) as server:
        assert_matches(checkpoint(), [1, 2, 3], server.complete([1, 2, 3], 1))
        refusal = server.http.post("/v1/completions", json=server.body([1, 2, 3], 2))
        assert refusal.status_code == 503 and "no Decode replica" in refusal.text
