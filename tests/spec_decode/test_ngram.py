"""The lookup of a sequence's latest tokens in its earlier ones."""

import random

import pytest

from glm_ray.spec_decode.ngram import SLICE_TOKENS, MatchOdds, NgramIndex


def indexed(tokens, odds=None):
    index = NgramIndex(tokens, 100)
    while not index.is_complete:
        index.index_earlier_slice()
    index.catch_up(odds or MatchOdds())
    return index


def text(length, seed=0):
    return random.Random(seed).choices(range(10, 150_000), k=length)


@pytest.mark.parametrize(
    ("tokens", "match_tokens", "continuation"),
    [
        ([1], 0, None),
        ([1, 2, 3, 2], 0, None),
        ([1, 2, 3, 4, 1, 2], 2, [3, 4, 1]),
        ([1, 2, 3, 9, 1, 2, 4, 8, 1, 2], 2, [4, 8, 1]),  # the latest of two that are as long
        ([5, 6, 7, 1, 2, 3, 9, 1, 2, 4, 5, 6, 7, 1, 2], 5, [3, 9, 1]),  # the longer, though it is older
        ([0, 0, 0], 2, [0, 0, 0]),
        ([1, 2, 1, 2], 2, [1, 2, 1]),
    ],
)
def test_it_continues_the_longest_match(tokens, match_tokens, continuation):
    index = indexed(tokens)
    assert index.match_tokens == match_tokens
    assert not match_tokens or index.continuation(3) == continuation


def test_it_finds_passages_anywhere_in_a_long_prompt_and_in_the_output():
    tokens, odds, choose = text(131072), MatchOdds(), random.Random(1)
    index, num_found = indexed(tokens), 0
    for token in text(200, seed=2):
        tokens.append(token)
        index.catch_up(odds)
    starts = [0, 131072 - SLICE_TOKENS - 6, 131072 - 6, 131072 + 50, *choose.choices(range(131000), k=196)]
    for start in starts:
        tokens += [1, *tokens[start : start + 14]]
        index.catch_up(odds)
        num_found += index.continuation(7) == tokens[start + 14 : start + 21] if index.match_tokens else 0
    assert num_found == len(starts)


def test_a_prompt_is_indexed_from_its_end_a_slice_at_a_time():
    prompt = text(3 * SLICE_TOKENS)
    tokens, odds = list(prompt), MatchOdds()
    index = NgramIndex(tokens, 100)
    for num_slices in (1, 2, 3):
        assert not index.is_complete
        index.index_earlier_slice()
        found = []
        for part in (2, 1, 0):
            start = part * SLICE_TOKENS + 100 * num_slices
            tokens += [1, *prompt[start : start + 13]]
            index.catch_up(odds)
            found.append(index.match_tokens == 13)
        assert found == [True] * num_slices + [False] * (3 - num_slices)
    assert index.is_complete


def test_a_copy_is_taken_up_again_two_tokens_after_an_edit():
    passage, odds = text(100), MatchOdds()
    tokens = [*passage, 1, *passage[:40]]
    index, matches = indexed(tokens), []
    for token in [2, *passage[41:45]]:
        tokens.append(token)
        index.catch_up(odds)
        matches.append(index.match_tokens)
    assert matches == [0, 0, 2, 3, 4] and index.continuation(2) == passage[45:47]


def test_the_odds_follow_what_matches_of_each_length_have_done():
    odds, choose = MatchOdds(), random.Random(0)
    for _ in range(2000):
        odds.note(3, choose.random() < 0.1)
        odds.note(32, choose.random() < 0.5)
    assert odds.chances(2, 1) == pytest.approx([0.1], abs=0.05)
    assert odds.chances(32, 3) == pytest.approx([0.5, 0.25, 0.125], abs=0.06)
