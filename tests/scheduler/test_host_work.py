"""Rank 0 runs no Python for each cached token or page, and the keys that it remembers are those that it would make."""

import sys
from array import array
from itertools import product

import pytest

from benchmarks.host_time import PAGE_TOKENS, Features, K, Rank, turns
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import Request
from glm_ray.kv_cache.keys import RUN_PAGES, PageKeys, page_key
from glm_ray.kv_cache.sequence_cache import SequenceCache

PAGE = 4
RUN = RUN_PAGES * PAGE


def count_lines(work):
    """Of Python, in any file. Each turn of a loop or a comprehension counts."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        return work(), lines
    finally:
        sys.settrace(earlier)


def lines_of_a_turn(features, cached_tokens, is_shared):
    rank = Rank(features)
    requests = turns(rank, cached_tokens, output_tokens=PAGE_TOKENS + 2 if not features.ngram else 3)
    rank.engine.generate([first := next(requests)])
    together = [next(requests)]
    if is_shared:
        together.append(Request("other", first.prompt[:cached_tokens] + rank.new_tokens(K), 1))
    outputs, lines = count_lines(lambda: rank.engine.generate(together))
    assert {tokens[0].cached_tokens for tokens in outputs.values()} == {cached_tokens}
    return lines


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("features", [Features(*flags) for flags in product((False, True), repeat=3)], ids=str)
def test_a_turn_runs_no_python_for_each_cached_page(features, is_shared):
    short, long = (lines_of_a_turn(features, tokens, is_shared) for tokens in (16 * K, 80 * K))
    more_pages = (1 + is_shared) * 64 * K // PAGE_TOKENS
    assert long - short < more_pages * 3 / 4  # a run of pages takes a few lines, and any loop over them one for each


def keys_of(page_keys, tokens, salt=b"", stops=()):
    cache = SequenceCache(array("I", tokens), salt)
    for num_pages in [*stops, (len(tokens) - page_keys.lookahead_tokens) // PAGE]:
        page_keys.extend(cache, num_pages)
        assert len(cache.keys) == num_pages
    return cache.keys


def chain_of(tokens, salt, lookahead_tokens):
    keys = [salt]
    for stop in range(PAGE, len(tokens) - lookahead_tokens + 1, PAGE):
        keys.append(page_key(keys[-1], array("I", tokens[stop - PAGE : stop + lookahead_tokens])))
    return keys[1:]


@pytest.mark.parametrize("has_draft_layer", [False, True])
def test_remembered_keys_depend_on_the_salt_and_on_every_token(has_draft_layer):
    page_keys = PageKeys(Limits(PAGE, 100 * RUN_PAGES, 4 * RUN, 64, 4, has_draft_layer=has_draft_layer))
    tokens = list(range(RUN)) * 3 + [7] * 9
    edges = (0, RUN - 1, RUN, RUN + 1, 2 * RUN, 3 * RUN)
    prompts = [tokens, *([*tokens[:at], 2**31, *tokens[at + 1 :]] for at in edges), tokens[: 2 * RUN]]
    for stops, salt, prompt in product(((1, RUN_PAGES + 3), ()), (b"", b"s" * 32), prompts):
        assert keys_of(page_keys, prompt, salt, stops) == chain_of(prompt, salt, int(has_draft_layer))


def test_remembered_keys_are_bounded_by_the_size_of_the_caches():
    page_keys = PageKeys(Limits(PAGE, RUN_PAGES, RUN, 64, 4, num_host_pages=RUN_PAGES))
    for token in range(20):
        assert keys_of(page_keys, [token] * RUN) == chain_of([token] * RUN, b"", 0)
    assert len(page_keys._runs) == 4
