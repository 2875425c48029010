"""Shards that are Ray actors start the child processes that check a fast path."""

import pytest

from glm_ray.config.parallel import MIN_OVERLAPPED_TOKENS
from tests.support.checkpoints import random_prompt
from tests.support.comparison import assert_matches
from tests.support.deployment import small
from tests.support.server import Server, serve_config


@pytest.mark.full
def test_a_prefill_pool_with_long_chunks_overlaps_them_by_default(checkpoint, tmp_path):
    model, prompt = checkpoint(max_position_embeddings=13312), random_prompt(MIN_OVERLAPPED_TOKENS + 7)
    args = small(model, tensor_parallel_size=2, max_prefill_tokens=MIN_OVERLAPPED_TOKENS + 64)
    with Server(tmp_path, serve_config(args, import_path="glm_ray.app:build")) as server:
        choices = [(replica["role"], replica["overlap_all_reduce"]) for replica in server.replicas()]
        assert choices == [("prefill", True), ("decode", False)]
        assert_matches(model, prompt, server.complete(prompt))
