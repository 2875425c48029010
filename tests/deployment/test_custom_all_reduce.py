"""`peer_all_reduce` through HTTP, on the reference kernels and shared memory."""

import os
import signal

import numpy as np
import psutil
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import CHUNK, PAGE
from tests.support.deployment import Deployment, small
from tests.support.server import is_alive


def buffer_files(replica):
    """Rank 0 maps one for each rank."""
    mappings = psutil.Process(replica["shard_pids"][0]).memory_maps()
    return [mapping.path for mapping in mappings if "-all-reduce-" in mapping.path]


def calls(replica):
    """How many one-shot sums it has made: a buffer ends with a count for each of 128 tokens and senders."""
    return int(np.fromfile(buffer_files(replica)[0], np.int32)[-128])


@pytest.mark.parametrize(
    ("family", "ranks", "drafts"),
    [
        ("glm5_next", 2, 2),
        *(pytest.param(family, 4, 0, marks=pytest.mark.full) for family in ("glm4_moe", "glm_moe_dsa")),
    ],
)
def test_decode_ranks_use_it_equal_transformers_and_outlive_a_death(checkpoint, tmp_path, family, ranks, drafts):
    model = checkpoint(None, family, drafts=True)
    args = small(model, tensor_parallel_size=ranks, speculative_tokens=drafts, peer_all_reduce=True)
    with Deployment(tmp_path, args) as server:
        [prefill], [decode] = server.replicas("prefill"), server.replicas("decode")
        assert (len(buffer_files(prefill)), len(buffer_files(decode))) == (0, ranks)
        before, prompts = calls(decode), [random_prompt(length) for length in (1, PAGE, CHUNK + 1)]
        streams = [server.start_stream(prompt, 18) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            model.assert_greedy(prompt, *stream.result())
        assert calls(decode) > before + 100
        assert f"peer_all_reduce agrees with gloo, and takes steps of up to {128 // ranks} tokens" in server.log

        (hold := server.faults / "hold-decode-1").write_text("38")
        stream = server.start_stream(prompt := random_prompt(20, "killed"), 24)
        wait_until(lambda: len(stream.token_ids) > 5, "it to decode")
        os.kill(decode["shard_pids"][1], signal.SIGKILL)
        hold.unlink()
        model.assert_greedy(prompt, *stream.result())
        assert not any(map(is_alive, decode["shard_pids"]))
