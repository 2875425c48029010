"""`peer_all_reduce` through HTTP, on the twins and shared memory."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.comparison import EDGE_LENGTHS, SMALL_SIZES, assert_matches
from tests.support.server import Server, serve_config, wait_until


def inbox_files(replica):
    return [each.path for each in psutil.Process(replica["shard_pids"][0]).memory_maps() if "-inbox-" in each.path]


def calls(replica):
    """How many one-shot sums it has made: an inbox ends with a count for each of 128 rows and senders."""
    return int(np.fromfile(inbox_files(replica)[0], np.int32)[-128])


@pytest.mark.parametrize(
    ("family", "ranks", "drafts"),
    [
        ("glm5_next", 2, 2),
        *(pytest.param(family, 4, 0, marks=pytest.mark.full) for family in ("glm4_moe", "glm_moe_dsa")),
    ],
)
def test_decode_ranks_use_it_equal_transformers_and_outlive_a_death(checkpoint, tmp_path, family, ranks, drafts):
    model, prompt = checkpoint(None, family, drafts=True), random_prompt(50, "killed")
    args = {"model": str(model.folder), "tensor_parallel_size": ranks, "speculative_tokens": drafts}
    with Server(tmp_path, serve_config(SMALL_SIZES | args | {"peer_all_reduce": True})) as server:
        [prefill], [decode] = server.replicas("prefill"), server.replicas("decode")
        assert (len(inbox_files(prefill)), len(inbox_files(decode))) == (0, ranks)
        before, prompts = calls(decode), [random_prompt(length) for length in EDGE_LENGTHS]
        with ThreadPoolExecutor(len(prompts)) as pool:
            for each, reply in zip(prompts, pool.map(lambda each: server.complete(each, 25), prompts), strict=True):
                assert_matches(model, each, reply)
        assert calls(decode) > before + 100
        assert f"peer_all_reduce agrees with gloo, and takes steps of up to {128 // ranks} rows" in server.log

        (server.faults / "hold-decode-1").write_text("70")
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(server.streamed, prompt, 40)
            wait_until(lambda: server.replicas("decode")[0]["running"], "it to decode")
            os.kill(decode["shard_pids"][1], signal.SIGKILL)
            (server.faults / "hold-decode-1").unlink()
        model.assert_greedy(prompt, *stream.result())
        assert not any(map(psutil.pid_exists, decode["shard_pids"]))
