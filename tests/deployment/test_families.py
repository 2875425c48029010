"""Every family against transformers, through a KV transfer and without one."""

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.comparison import assert_matches
from tests.support.deployment import Deployment, small
from tests.support.families import FAMILIES, MLA_FAMILIES
from tests.support.served_comparison import compare_over_http

CACHE_KINDS = {
    "glm4_moe": [],  # test_disaggregated.py drops one of its pages
    "glm4_moe_lite": ["latent", "rope_key"],
    "glm_moe_dsa": ["latent", "rope_key", "key"],
    "glm5_next": ["latent", "key", "unfinished_pool", "matrix", "convolution_window"],
}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def is_full(request):
    return request.node.get_closest_marker("full") is not None


@pytest.mark.parametrize(
    ("family", "ranks", "quantisation"),
    [
        ("glm_moe_dsa", 1, "block"),
        ("glm5_next", 1, "block"),
        *(full(family, 1, None) for family in FAMILIES),
        full("glm4_moe", 1, "channel"),
        *(full(family, 2, "block") for family in ("glm4_moe", "glm5_next")),
        *(full(family, 4, None) for family in FAMILIES),
    ],
)
def test_equals_transformers_and_needs_every_kind_of_transferred_state(
    checkpoint, tmp_path, is_full, family, ranks, quantisation
):
    model = checkpoint(quantisation, family)
    with Deployment(tmp_path, small(model, tensor_parallel_size=ranks)) as server:
        assert [len(replica["shard_pids"]) for replica in server.replicas()] == [ranks, ranks]
        compare_over_http(server, model, is_exhaustive=is_full)
        for kind in CACHE_KINDS[family]:
            (server.faults / "erase").write_text(kind)
            prompt = random_prompt(39, kind)  # it ends three tokens into one of the indexer's pools
            reply = server.complete(prompt, 10)
            with pytest.raises(AssertionError):
                assert_matches(model, prompt, reply)

        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}
        refusal = server.http.post("/v1/chat/completions", json={"messages": [image]})
        assert refusal.status_code == 400 and "text only" in refusal.json()["error"]["message"]


@pytest.mark.parametrize(
    ("family", "ranks", "quantisation"),
    [
        ("glm4_moe", 1, None),
        full("glm4_moe", 4, None),
        full("glm4_moe", 4, "block"),
        full("glm4_moe", 8, "channel"),
        *(full(family, 4, "block") for family in MLA_FAMILIES),
    ],
)
def test_a_colocated_replica_equals_transformers(checkpoint, tmp_path, is_full, family, ranks, quantisation):
    model = checkpoint(quantisation, family)
    with Deployment(tmp_path, small(model, tensor_parallel_size=ranks, mode="colocated")) as server:
        assert [len(replica["shard_pids"]) for replica in server.replicas()] == [ranks]
        compare_over_http(server, model, is_exhaustive=is_full)
