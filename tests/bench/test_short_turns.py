"""`benchmarks.short_turns` against a stand-in for vLLM."""

import asyncio
from dataclasses import replace

import pytest

from benchmarks.short_turns import Round, Sizes, measure
from glm_ray.errors import CommandError
from glm_ray.tools.bench.server import Streamed

SIZES = Sizes(cold_tokens=200, history_tokens=65, turn_tokens=10, stream_tokens=4000)


def test_each_round_has_a_new_cold_prompt_and_turns_that_share_only_the_history(vllm, capsys):
    vllm.first_token_s = 0.2
    asyncio.run(measure(vllm.url, SIZES, rounds=2, idle_s=0))
    prompts = [body["prompt"] for body in vllm.bodies]
    assert list(map(len, prompts)) == [200, *[65, 16, 200, 75, 75, 75] * 2]
    assert len({prompt[0] for prompt in prompts if len(prompt) == 200}) == 3
    assert len({prompt[65] for prompt in prompts if len(prompt) == 75}) == 6
    assert capsys.readouterr().out.count("64 of 75 tokens cached") == 6


@pytest.mark.parametrize("arrivals_s", [[0, 9, 12, 13, 14.5, 30], [0, 9.5, 11, 13, 16, 30]])
def test_the_longest_gap_may_straddle_either_end_of_the_cold_prompt(arrivals_s):
    assert Round(cold=Streamed(10, [14]), turns=[], stream=Streamed(0, arrivals_s)).longest_gap_s == 3


@pytest.mark.parametrize(
    ("changes", "failing_request", "cause"),
    [
        ({"cold_tokens": 4096}, None, "exceeds max_model_len"),
        ({"stream_tokens": 2}, None, "raise --stream-tokens"),
        ({}, 3, "stream ended before its round: overloaded"),
        ({}, 7, "75 tokens failed: overloaded"),
    ],
)
def test_a_round_that_cannot_be_measured_says_why(vllm, changes, failing_request, cause):
    vllm.before_reply = lambda number: "overloaded" if number == failing_request else None
    with pytest.raises(CommandError, match=cause):
        asyncio.run(measure(vllm.url, replace(SIZES, **changes), rounds=1, idle_s=0))
