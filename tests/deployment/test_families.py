"""The families with a latent cache, disaggregated: against transformers, and with part of what moves erased."""

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.comparison import SMALL_SIZES, assert_matches, compare_over_http
from tests.support.server import Server, serve_config

KINDS = {
    "glm4_moe_lite": ["latent", "rope_key"],
    "glm_moe_dsa": ["latent", "rope_key", "key"],
    "glm5_next": ["latent", "key", "unfinished_pool", "matrix", "convolution_window"],
}


@pytest.mark.parametrize(
    ("family", "ranks", "quantisation"),
    [
        ("glm4_moe_lite", 1, None),
        ("glm_moe_dsa", 1, "block"),
        ("glm5_next", 2, "block"),
        *(pytest.param(family, 4, None, marks=pytest.mark.full) for family in KINDS),
    ],
)
def test_equals_transformers_and_needs_every_kind_of_transferred_state(
    checkpoint, tmp_path, family, ranks, quantisation
):
    model = checkpoint(quantisation, family)
    args = SMALL_SIZES | {"model": str(model.folder), "tensor_parallel_size": ranks}
    with Server(tmp_path, serve_config(args)) as server:
        compare_over_http(server, model)
        for kind in KINDS[family]:
            (server.faults / "erase").write_text(kind)
            prompt = random_prompt(39, kind)  # three tokens into a pool
            reply = server.complete(prompt, 18)
            with pytest.raises(AssertionError):
                assert_matches(model, prompt, reply)

        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}
        refusal = server.http.post("/v1/chat/completions", json={"messages": [image]})
        assert refusal.status_code == 400 and "text only" in refusal.json()["error"]["message"]
