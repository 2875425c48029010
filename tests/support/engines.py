"""Engines in the test's own process."""

from glm_ray.config.settings import Settings
from glm_ray.ipc.requests import Request, Sampling
from glm_ray.replica.local import local_engine
from tests.support.checkpoints import random_prompt
from tests.support.comparison import SMALL_SIZES, mean_error
from tests.support.families import REAL_HEADS

GPU_PROMPTS = [random_prompt(length, seed) for length in (1, 63, 64, 65, 200, 700) for seed in range(3)]
GPU_OUTPUT_TOKENS = 24


def gpu_config(family="glm4_moe"):
    """With enough positions for the largest tiles."""
    return {"family": family, "max_position_embeddings": 2048} | REAL_HEADS[family]


def start(folder, processors=None, **settings):
    return local_engine(
        Settings.parse({"model": str(folder), "tensor_parallel_size": 1} | SMALL_SIZES | settings), processors
    )


def generate(engine, prompts, max_tokens, **sampling):
    requests = [Request(str(index), prompt, max_tokens, Sampling(**sampling)) for index, prompt in enumerate(prompts)]
    return list(engine.generate(requests).values())


def assert_greedy(model, prompts, outputs):
    for prompt, tokens in zip(prompts, outputs, strict=True):
        model.assert_greedy(prompt, [token.token_id for token in tokens], [token.logprob for token in tokens])


def low_precision_error(model, engine, prompts=GPU_PROMPTS):
    outputs = generate(engine, prompts, GPU_OUTPUT_TOKENS, top_logprobs=10)
    runs = [
        (prompt, [token.token_id for token in tokens], [token.top_logprobs for token in tokens])
        for prompt, tokens in zip(prompts, outputs, strict=True)
    ]
    return mean_error(model, runs)


def reference_error(model, **settings):
    return low_precision_error(model, start(model.folder, dtype="bfloat16", max_prefill_tokens=512, **settings))
