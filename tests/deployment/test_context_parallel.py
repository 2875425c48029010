"""A divided latent cache through HTTP, against transformers."""

import os
import signal

import pytest

from glm_ray.admission import ledger
from glm_ray.errors import DeploymentError
from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import PAGE, assert_matches, cached_tokens
from tests.support.deployment import Deployment, small
from tests.support.families import MLA_FAMILIES, full_unless

# From a token that one rank holds alone to several pages on each, in chunks that go by position and by token.
LENGTHS = [1, 2, 3, PAGE, PAGE + 1, 70, 150, 290]
POOL_TOKENS = 32 * PAGE


@pytest.mark.parametrize(
    ("family", "ranks", "dividing", "mode", "drafts"),
    [
        ("glm_moe_dsa", 2, 2, "disaggregated", 2),
        *(
            full_unless(False, family, 4, dividing, mode, drafts)
            for family in MLA_FAMILIES
            for dividing in (2, 4)
            for mode, drafts in (("colocated", 3 * (dividing == 2)), ("disaggregated", 3 * (dividing == 4)))
        ),
    ],
)
def test_equals_transformers_with_hits_drafts_preemption_and_a_killed_shard(
    checkpoint, tmp_path, monkeypatch, request, family, ranks, dividing, mode, drafts
):
    monkeypatch.setattr(ledger, "RESERVED_OUTPUT_TOKENS", 2)
    model = checkpoint(None, family, drafts=True)
    args = small(model, tensor_parallel_size=ranks, context_parallel_size=dividing, mode=mode)
    args |= {"max_prefill_tokens": 160, "max_total_tokens": POOL_TOKENS}
    with Deployment(tmp_path, args | {"speculative_tokens": drafts, "adaptive_speculation": False}) as server:
        assert {replica["context_parallel_size"] for replica in server.replicas()} == {dividing}

        def complete_all(prompts, max_tokens):
            replies = server.complete_together(prompts, max_tokens)
            for prompt, reply in zip(prompts, replies, strict=True):
                assert_matches(model, prompt, reply)
            return replies

        prompts = [random_prompt(length, "divided") for length in LENGTHS]
        complete_all(prompts[:-1], 6)
        complete_all(prompts[-1:], 6)
        assert cached_tokens(complete_all([prompts[-1] + random_prompt(9)], 4)[0]) == LENGTHS[-1] // PAGE * PAGE
        if not request.node.get_closest_marker("full"):
            return

        # Three fit the pool at first, and outgrow it.
        (slow := server.faults / "slow-decode-1").write_text("0.5")
        prompts = [random_prompt(9 * PAGE - 4, seed) for seed in range(3)]
        streams = [server.start_stream(prompt, 3 * PAGE) for prompt in prompts]
        wait_until(lambda: all(len(stream.token_ids) > 1 for stream in streams), "all to decode")
        slow.unlink()
        for prompt, stream in zip(prompts, streams, strict=True):
            model.assert_greedy(prompt, *stream.result())
        wait_until(lambda: server.replicas("decode")[0]["preemptions"], "a preemption", timeout_s=5)
        assert not drafts or server.counter("accepted_draft_tokens") > 0

        (hold := server.faults / "hold-decode-1").write_text("54")
        stream = server.start_stream(prompt := random_prompt(40, "killed"), 24)
        wait_until(lambda: len(stream.token_ids) > 3, "some steps")
        os.kill(server.replicas("decode")[0]["shard_pids"][1], signal.SIGKILL)
        hold.unlink()
        model.assert_greedy(prompt, *stream.result())
        server.wait_idle()


@pytest.mark.parametrize("family", [full_unless(family == "glm5_next", family) for family in MLA_FAMILIES])
def test_a_link_that_delivers_wrongly_fails_the_start_before_loading(checkpoint, tmp_path, family):
    args = small(checkpoint(None, family), tensor_parallel_size=2, context_parallel_size=2, mode="colocated")
    deployment = Deployment(tmp_path, args)
    (deployment.faults / "swap-exchange-1").touch()
    with pytest.raises(DeploymentError, match=r"off the undivided result.*set context_parallel_size: 1"), deployment:
        pass
    assert not (deployment.faults / "loading").exists()
