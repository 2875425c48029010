"""Sessions that outgrow the KV pool, through HTTP."""

import os
import signal

import pytest

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.tools.bench.scrape import Scrape
from glm_ray.worker.profile_run import measure
from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import PAGE, assert_matches, cached_tokens
from tests.support.deployment import Deployment, small
from tests.support.engines import generate, start
from tests.support.families import FAMILIES, full_unless

SESSION_PAGES, REPLY_TOKENS = 6, 7


def sized(model, **values):
    """A pool that holds 2 sessions and a host cache that holds 20, each with three checkpoints."""
    args = small(model, max_total_tokens=2 * SESSION_PAGES * PAGE, max_state_checkpoints=6, **values)
    footprint, ranks = measure(Settings.parse(args), read_config(model.folder)), args["tensor_parallel_size"]
    state_pages = ranks * footprint.host_pages_per_state
    num_pages = 20 * (SESSION_PAGES + 3 * state_pages) * args.get("pipeline_parallel_size", 1)
    return args | {"host_cache_gib": num_pages * footprint.host_page_bytes / 2**30}


def evict_everything(server):
    for seed in range(4):
        server.complete(random_prompt(SESSION_PAGES * PAGE - 1, f"evicting {seed}"), 1)


@pytest.mark.parametrize(
    ("family", "drafts", "layout"),
    [
        *(full_unless(family == "glm5_next", family, 2 * (family == "glm5_next"), {}) for family in FAMILIES),
        *(full_unless(False, family, 2, {"mode": "disaggregated"}) for family in FAMILIES),
        full_unless(False, "glm5_next", 0, {}),
        full_unless(False, "glm5_next", 2, {"pipeline_parallel_size": 2}),
        full_unless(False, "glm4_moe_lite", 0, {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}),
        full_unless(False, "glm4_moe", 0, {"tensor_parallel_size": 4}),
        full_unless(False, "glm4_moe_lite", 0, {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}),
        full_unless(False, "glm_moe_dsa", 2, {"tensor_parallel_size": 4, "context_parallel_size": 2}),
        full_unless(False, "glm5_next", 2, {"tensor_parallel_size": 2, "context_parallel_size": 2}),
    ],
    ids=str,
)
def test_every_later_turn_of_twelve_sessions_is_a_hit_and_changes_nothing(checkpoint, tmp_path, family, drafts, layout):
    model = checkpoint(None, family, drafts=True)
    args = sized(model, **{"mode": "colocated", "speculative_tokens": drafts, "adaptive_speculation": False} | layout)
    uncached = start(model.folder, prefix_cache=False, kv_cache_dtype=args.get("kv_cache_dtype", "auto"))
    sessions, reusable_tokens, turns = [random_prompt(2 * PAGE + 12, seed) for seed in range(12)], 0, []
    with Deployment(tmp_path, args) as server:
        for turn in range(3):
            for history in sessions:
                reply = server.complete(history, REPLY_TOKENS)
                assert cached_tokens(reply) == reusable_tokens // PAGE * PAGE
                turns.append((list(history), reply["choices"][0]))
                history += reply["choices"][0]["token_ids"] + random_prompt(PAGE - REPLY_TOKENS, turn)
            # Each reply passes an edge between pages. A prefill replica never has it.
            reusable_tokens = len(turns[-1][0]) + (REPLY_TOKENS if args["mode"] == "colocated" else 0)
        server.wait_idle()
        status = server.replicas()[0] if args["mode"] == "colocated" else server.replicas("prefill")[0]
        assert status["host_loads"] == 24 and status["host_load_seconds"] > 0 == status["host_evicted_tokens"]
        assert status["gpu_evicted_tokens"] >= status["host_hit_tokens"] > status["kv_tokens_total"]
        assert 0 < status["host_tokens_in_use"] < status["host_tokens_total"]
        hits = {tier: status[f"{tier}_hit_tokens"] for tier in ("gpu", "host")}
        wait_until(lambda: hits_by_tier(server) == hits, "/metrics to agree", 5)
        assert {tier: sum(line[f"{tier}_cached_tokens"] for line in server.request_lines()) for tier in hits} == hits
    expected = generate(uncached, [prompt for prompt, _ in turns], REPLY_TOKENS)
    tolerance = 0.05 if "kv_cache_dtype" in layout else 1e-3
    for (_, choice), tokens in zip(turns, expected, strict=True):
        assert choice["token_ids"] == [token.token_id for token in tokens]
        logprobs = [token.logprob for token in tokens]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=tolerance)


def hits_by_tier(server):
    return Scrape(server.http.get("/metrics").text).by("tier", "glm_ray_cache_hit_tokens_total")


def test_a_cancel_or_a_kill_in_mid_copy_loses_and_spoils_nothing(checkpoint, tmp_path):
    model, prompt = checkpoint(None, "glm5_next", drafts=True), random_prompt(4 * PAGE + 3, "copied")
    args = sized(model, mode="colocated", tensor_parallel_size=2, context_parallel_size=2)
    with Deployment(tmp_path, args) as server:
        hold, copying = server.faults / "hold-copy-1", server.faults / "copying"
        assert_matches(model, prompt, server.complete(prompt, 2))
        evict_everything(server)

        hold.touch()
        with server.unread_request(prompt, 2):
            wait_until(copying.exists, "the load to begin")
        wait_until(lambda: server.counter("cancelled_requests"), "the cancel")
        other = random_prompt(PAGE - 3, "meanwhile")
        assert_matches(model, other, server.complete(other, 2))
        assert server.replicas()[0]["kv_tokens_in_use"] >= 4 * PAGE  # a rank may still write to them
        hold.unlink()
        server.wait_idle()

        evict_everything(server)
        reply = server.complete(prompt, 2)
        assert cached_tokens(reply) == 4 * PAGE
        assert_matches(model, prompt, reply)

        evict_everything(server)
        server.wait_idle()
        copying.unlink(), hold.touch()
        stream = server.start_stream(prompt, 3)
        wait_until(copying.exists, "the load to begin")
        pids = server.replicas()[0]["shard_pids"]
        (cache_file,) = host_cache_files(pids[0])
        assert host_cache_files(pids[1]) == {cache_file}
        os.kill(pids[1], signal.SIGKILL)
        hold.unlink()
        model.assert_greedy(prompt, *stream.result())
        assert not any(cache_file in host_cache_files(pid) for pid in [*pids, os.getpid()])


def host_cache_files(pid):
    """The inodes that a process has mapped."""
    try:
        with open(f"/proc/{pid}/maps") as maps:
            return {line.split()[4] for line in maps if "glm-ray-host-cache" in line}
    except FileNotFoundError:
        return set()
