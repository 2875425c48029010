"""The arithmetic, on given times."""

import pytest

from glm_ray.tools.bench.kinds import Burst, Decode, Frontier, Mixed
from glm_ray.tools.bench.server import Streamed, Usage

# Five tokens each. The second is sent a second later, and its first event holds three.
REPLIES = [Streamed(10, [11, 11.5, 12, 12.5, 13], 1, Usage(100, 5)), Streamed(11, [11.5, 12.5, 14.5], 3, Usage(100, 5))]


def test_frontier():
    expected = {"cold_ttft_ms": 1000, "warm_ttft_ms": 500, "prefill_tokens_per_s": 100, "decode_tokens_per_s": 1}
    assert Frontier(100, 5).figures(REPLIES) == pytest.approx(expected)


def test_decode():
    assert Decode(100, 5, 1).figures(REPLIES[:1]) == pytest.approx(
        {"stream_tokens_per_s": 2, "total_tokens_per_s": 5 / 3}
    )
    assert Decode(100, 5, 2).figures(REPLIES) == pytest.approx(
        {"stream_tokens_per_s": 1, "total_tokens_per_s": 10 / 4.5}
    )


def test_burst():
    expected = {"ttft": (750, 750, 995), "tpot": (1000, 1000, 1490), "inter_token": (5000 / 6, 500, 1950)}
    figures = Burst(100, 5, 2).figures(REPLIES)
    for name, values in expected.items():
        assert [figures[f"{name}_{statistic}_ms"] for statistic in ("mean", "median", "p99")] == pytest.approx(values)


def test_mixed_keeps_the_streams_apart_from_the_long_prompts():
    long = [Streamed(10, [10 + ttft_s], 1, Usage(100, 1)) for ttft_s in (2, 3, 7)]
    figures = Mixed(100, 5, 2).figures(REPLIES + long)
    assert [figures[name] for name in ("inter_token_p99_ms", "cold_ttft_ms")] == pytest.approx([1950, 3000])
