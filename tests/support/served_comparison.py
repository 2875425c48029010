"""Holds a running deployment to transformers."""

from tests.support.checkpoints import random_prompt
from tests.support.comparison import EDGE_LENGTHS, PAGE, assert_matches, cached_tokens

_OUTPUT_TOKENS = PAGE + 2  # so that every reply crosses into another page


def compare_over_http(server, model, is_exhaustive=False):
    """Across chunk and page edges: cold, from the cache, and in a second turn.

    The prompts go in a batch. `is_exhaustive` also sends them one at a time, which takes five times the steps.
    """
    if is_exhaustive:
        _compare_cold_and_warm(server, model, [random_prompt(length, "alone") for length in EDGE_LENGTHS], clients=1)
    prompts = [random_prompt(length, "batch") for length in EDGE_LENGTHS]
    replies = _compare_cold_and_warm(server, model, prompts, clients=len(prompts))
    for prompt, reply in zip(prompts[-3:], replies[-3:], strict=True):
        second_turn = prompt + reply["choices"][0]["token_ids"][:9] + random_prompt(22)
        answer = server.complete(second_turn, 4)
        assert cached_tokens(answer) >= len(prompt) // PAGE * PAGE
        assert_matches(model, second_turn, answer)
    server.wait_idle()


def _compare_cold_and_warm(server, model, prompts, clients):
    for is_warm in (False, True):
        replies = server.complete_together(prompts, _OUTPUT_TOKENS, clients)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert reply["usage"]["completion_tokens"] == _OUTPUT_TOKENS
            # The last token of a prompt is always computed, for its logits.
            assert cached_tokens(reply) == ((len(prompt) - 1) // PAGE * PAGE if is_warm else 0)
            assert_matches(model, prompt, reply)
    return replies
