"""Comparisons with transformers that several deployments go through."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.checkpoints import random_prompt

PAGE, CHUNK = 16, 40
SMALL_SIZES = {"device": "cpu", "dtype": "float32", "page_size": PAGE, "max_prefill_tokens": CHUNK}
EDGE_LENGTHS = [1, PAGE - 1, PAGE, PAGE + 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 3 * CHUNK + 11]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_matches(model, prompt, reply):
    choice = reply["choices"][0]
    model.assert_greedy(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def compare_over_http(server, model):
    """Alone and in a batch, across chunk and page edges, cold, from the cache, and in a second turn."""
    for seed, workers in enumerate([1, len(EDGE_LENGTHS)]):
        prompts = [random_prompt(length, seed) for length in EDGE_LENGTHS]
        for is_warm in (False, True):
            with ThreadPoolExecutor(workers) as pool:
                replies = list(pool.map(lambda prompt: server.complete(prompt, PAGE + 2), prompts))
            for prompt, reply in zip(prompts, replies, strict=True):
                assert reply["usage"]["completion_tokens"] == PAGE + 2
                assert cached_tokens(reply) == ((len(prompt) - 1) // PAGE * PAGE if is_warm else 0)
                assert_matches(model, prompt, reply)
    for prompt, reply in list(zip(prompts, replies, strict=True))[-3:]:
        second_turn = prompt + reply["choices"][0]["token_ids"][:9] + random_prompt(22)
        answer = server.complete(second_turn)
        assert cached_tokens(answer) >= len(prompt) // PAGE * PAGE
        assert_matches(model, second_turn, answer)
    server.wait_idle()


def mean_error(model, runs):
    """How far reported log-probabilities lie from the oracle's, for runs of (prompt, tokens, top log-probabilities).

    The oracle is fed each run's own tokens, so runs that part ways in low precision stay comparable.
    """
    errors = []
    for prompt, output, tops in runs:
        ids, reported = torch.tensor(tops, dtype=torch.float64).unbind(-1)
        errors.append((model.logprobs(prompt, output).gather(1, ids.long()) - reported).abs().flatten())
    return float(torch.cat(errors).mean())
