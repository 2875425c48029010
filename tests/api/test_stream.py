"""A replay goes on exactly where the attempt before it ended."""

import asyncio

import pytest

from glm_ray.api.stream import TokenStream
from glm_ray.ipc.requests import Request, Token

PROMPT = [1, 2, 3]


def next_token_id(context):
    """It depends on all of the context, so a token that is lost or repeated changes those after it."""
    return sum(position * token_id for position, token_id in enumerate(context, 1)) % 1009 + len(context)


def run_attempt(stream, num_tokens, cached_tokens=0):
    """As an engine would, until it fails after `num_tokens`. The first token comes twice, from both pools."""
    attempt = stream.attempt
    context = list(attempt.prompt)
    for index in range(min(num_tokens, attempt.max_tokens)):
        context.append(next_token_id(context))
        finish_reason = "length" if index + 1 == attempt.max_tokens else None
        token = Token(attempt.id, index, context[-1], 0.0, [], finish_reason, cached_tokens, joules=index + 1.0)
        stream.put(token)
        if index == 0:
            stream.put(token)


def summary(stream):
    tokens = asyncio.run(stream.read())
    return [(token.index, token.token_id, token.finish_reason, token.cached_tokens, token.joules) for token in tokens]


@pytest.mark.parametrize("tokens_before_each_failure", [[0], [1], [4], [9], [3, 0, 2]], ids=str)
def test_a_replayed_request_has_the_tokens_of_an_undisturbed_one(tokens_before_each_failure):
    undisturbed, replayed = (TokenStream(Request("a", PROMPT, 10)) for _ in range(2))
    run_attempt(undisturbed, 10)
    attempt_ids, num_made = {"a"}, 0
    for num_tokens in tokens_before_each_failure:
        run_attempt(replayed, num_tokens, cached_tokens=num_made)
        num_made += num_tokens
        replayed.begin_attempt()
        attempt_ids.add(replayed.attempt.id)
        assert replayed.attempt.replayed_tokens == num_made
        assert (replayed.reservation.prompt_tokens, replayed.reservation.max_tokens) == (
            len(PROMPT) + num_made,
            10 - num_made,
        )
    run_attempt(replayed, 100, cached_tokens=num_made)
    assert summary(replayed) == summary(undisturbed)
    assert len(attempt_ids) == 1 + len(tokens_before_each_failure)


def test_a_prompt_is_scored_again_only_if_its_scores_have_not_come():
    stream = TokenStream(Request("a", PROMPT, 10, prompt_logprobs=2))
    stream.begin_attempt()
    assert stream.attempt.prompt_logprobs == 2
    run_attempt(stream, 1)
    stream.begin_attempt()
    assert stream.attempt.prompt_logprobs is None


def test_deaths_in_a_row_make_a_suspect_and_a_long_attempt_clears_it():
    stream, limits = TokenStream(Request("a", PROMPT, 100)), []
    for after_death in (True, False, True):
        stream.begin_attempt(after_death)
        limits.append(stream.reservation.max_suspects)
    assert (limits, stream.failures) == ([None, 16, 1], 3) and not stream.clear_of_suspicion()
    run_attempt(stream, 32)
    assert [stream.clear_of_suspicion(), stream.clear_of_suspicion()] == [True, False]
    for _ in range(2):
        stream.begin_attempt(after_death=False)
    assert (stream.failures, stream.reservation.max_suspects) == (2, None)


def test_prefixes_grow_by_a_half_or_a_third_and_are_shared_up_to_the_first_difference():
    prompts = [7] * 200, [7] * 70 + [8] * 130
    one, other = (TokenStream(Request("a", prompt, 1)).reservation.prefixes for prompt in prompts)
    assert [length for length, _ in one] == [16, 32, 48, 64, 96, 128, 192]
    assert [length for length, checksum in one if (length, checksum) in other] == [16, 32, 48, 64]
