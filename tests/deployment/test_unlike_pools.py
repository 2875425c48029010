"""Pools with different layouts against transformers. tests/kv_transfer/test_resharding.py has every pair."""

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import CHUNK, PAGE, assert_matches
from tests.support.deployment import Deployment, small
from tests.support.families import FAMILIES, MLA_FAMILIES, SIX_LAYERS, full_unless
from tests.support.served_comparison import compare_over_http

LAYOUTS = {
    "TP1": {"tensor_parallel_size": 1},
    "TP2": {"tensor_parallel_size": 2},
    "TP4": {"tensor_parallel_size": 4},
    "TP2 divided": {"tensor_parallel_size": 2, "context_parallel_size": 2},
    "TP4 divided": {"tensor_parallel_size": 4, "context_parallel_size": 4},
    "2 stages": {"pipeline_parallel_size": 2},
    "3 stages": {"pipeline_parallel_size": 3},
    "2 stages of TP2": {"pipeline_parallel_size": 2, "tensor_parallel_size": 2},
}
MATRIX = [
    *((family, *pair) for family in FAMILIES for pair in (("TP4", "TP2"), ("TP1", "TP4"))),
    *((family, *pair) for family in MLA_FAMILIES for pair in (("TP4 divided", "TP2"), ("TP1", "TP2 divided"))),
    *((family, *pair) for family in FAMILIES for pair in (("2 stages", "TP1"), ("TP1", "2 stages"))),
    ("glm5_next", "TP2 divided", "TP1"),
]
QUICK = [("glm5_next", "TP2 divided", "TP1")]


def unlike(model, prefill, decode, **args):
    return small(model, prefill=LAYOUTS[prefill], decode=LAYOUTS[decode], **args)


def assert_has_layouts(server, *names):
    sizes = [
        LAYOUTS[name].get("tensor_parallel_size", 1) * LAYOUTS[name].get("pipeline_parallel_size", 1) for name in names
    ]
    assert [len(server.replicas(role)[0]["shard_pids"]) for role in ("prefill", "decode")] == sizes


@pytest.mark.parametrize(("family", "prefill", "decode"), [full_unless(case in QUICK, *case) for case in MATRIX])
def test_equals_transformers(checkpoint, tmp_path, family, prefill, decode):
    model = checkpoint(None, family)
    with Deployment(tmp_path, unlike(model, prefill, decode)) as server:
        assert_has_layouts(server, prefill, decode)
        compare_over_http(server, model)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_two_stages_feed_three_with_other_cuts(checkpoint, tmp_path, family):
    model = checkpoint(None, family, num_hidden_layers=6, **SIX_LAYERS[family])
    with Deployment(tmp_path, unlike(model, "2 stages", "3 stages")) as server:
        assert_has_layouts(server, "2 stages", "3 stages")
        compare_over_http(server, model)


@pytest.mark.full
@pytest.mark.parametrize(("prefill", "decode"), [("TP1", "TP4"), ("TP4", "TP2")])
def test_padded_heads_equal_transformers(checkpoint, tmp_path, prefill, decode):
    """Of three KV heads, the last of two ranks has one and a padded one, and the last of four has none."""
    model = checkpoint(None, num_attention_heads=6, num_key_value_heads=3)
    with Deployment(tmp_path, unlike(model, prefill, decode)) as server:
        compare_over_http(server, model)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("glm4_moe", "TP1", "TP2"),
        ("glm4_moe_lite", "TP2 divided", "2 stages"),
        ("glm_moe_dsa", "2 stages", "TP2 divided"),
        ("glm5_next", "2 stages of TP2", "TP1"),
    ],
)
def test_the_draft_layer_drafts_as_it_does_after_no_transfer(checkpoint, tmp_path, family, prefill, decode):
    model, prompt = checkpoint(None, family, drafts=True), random_prompt(2 * CHUNK + 7)
    drafting, counts = {"speculative_tokens": 2, "speculative_method": "mtp", "adaptive_speculation": False}, []
    for index, args in enumerate([unlike(model, prefill, decode), small(model, mode="colocated")]):
        (scratch := tmp_path / str(index)).mkdir()
        with Deployment(scratch, args | drafting) as server:
            assert_matches(model, prompt, server.complete(prompt, 40))
            server.wait_idle()
            counts.append(server.counter("accepted_draft_tokens"))
    print(counts)
    assert counts[0] == pytest.approx(counts[1], abs=2) and counts[1] > 5


@pytest.mark.full
def test_a_failed_or_abandoned_resharding_frees_everything_and_poisons_no_cache(checkpoint, tmp_path):
    model, prompt = checkpoint(), random_prompt(5 * PAGE + 3)
    with Deployment(tmp_path, unlike(model, "TP1", "TP2")) as server:
        (server.faults / "hold-read-0").touch()
        with server.unread_request(prompt, 400):
            wait_until(lambda: server.replicas("decode")[0]["kv_tokens_in_use"], "the transfer to start")
        (server.faults / "hold-read-0").unlink()
        server.wait_idle()
        for rank in (0, 1):
            prompt = random_prompt(5 * PAGE + 3, rank)
            (server.faults / f"fail-once-{rank}").touch()
            for _ in ("replayed", "cached"):
                assert_matches(model, prompt, server.complete(prompt))
            assert not (server.faults / f"fail-once-{rank}").exists()
        server.wait_idle()
