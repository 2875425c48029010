"""How many tokens are drafted, for GLM-5.2 at TP4."""

import random
from collections import Counter

import pytest

from benchmarks.slices import write_config
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.spec_decode.draft_length import DraftLength


@pytest.fixture
def start(tmp_path):
    config = read_config(write_config("glm-5.2-rank", tmp_path)).model_copy(update={"num_hidden_layers": 78})
    fixed = {"model": "m", "tensor_parallel_size": 1, "speculative_tokens": 3}
    return lambda **values: DraftLength(Settings(**fixed | values), config)


def run(draft_length, streams, chances, steps=400):
    """Each step's choice, where a draft at each depth is accepted with these chances."""
    choices, draw = [], random.Random(0).random
    for _ in range(steps):
        choices.append(drafts := draft_length.choose(Counter({(): streams}), streams, streams)[()].num_drafts)
        accepted = [[*(draw() < chance for chance in chances[:drafts]), False].index(False) for _ in range(streams)]
        draft_length.learn([drafts] * streams, accepted)
    return choices


@pytest.mark.parametrize(
    ("streams", "chances", "usual"),
    [
        (1, [0.9, 0.9, 0.9], 3),
        (1, [0.9, 0.0, 0.0], 1),
        (1, [0.0, 0.0, 0.0], 0),
        (16, [0.9, 0.9, 0.9], 3),
        (16, [0.2, 0.2, 0.2], 0),  # the drafts would wake more experts than they are worth
        (200, [0.9, 0.9, 0.9], 1),
        (300, [1.0, 1.0, 1.0], 0),
    ],
)
def test_it_drafts_as_far_as_pays(start, streams, chances, usual):
    assert run(start(), streams, chances).count(usual) > 300


def test_it_notices_when_drafts_are_good_again(start):
    draft_length = start()
    assert run(draft_length, 8, [0.0] * 3).count(0) > 380
    assert run(draft_length, 8, [0.95] * 3)[-100:] == [3] * 100


def test_without_adapting_only_the_tokens_of_a_step_limit_it(start):
    draft_length = start(adaptive_speculation=False)
    choices = [run(draft_length, streams, [0.0] * 3, 9)[-1] for streams in (1, 128, 129, 256, 257, 1024)]
    assert choices == [3, 3, 2, 1, 0, 0]


GOOD, POOR = tuple(0.95**count for count in range(1, 8)), (0.1, 0.03)


@pytest.mark.parametrize(
    ("streams", "counts"),
    [
        ({GOOD: 1}, [7]),
        ({POOR: 1}, [0]),
        ({(0.6, 0.3, 0.1): 1}, [2]),
        ({GOOD: 4, POOR: 2, (): 2}, [7, 0, 0]),
        ({GOOD: 1, (): 63}, [0, 0]),  # every stream would be padded for one's sake
        ({GOOD: 128}, [3]),
    ],
)
def test_it_copies_as_far_as_pays(start, streams, counts):
    total = sum(streams.values())
    choices = start(speculative_method="ngram", speculative_tokens=7).choose(Counter(streams), total, total)
    assert [choices[chances].num_drafts for chances in streams] == counts


def test_each_stream_takes_the_better_of_its_copy_and_the_draft_layers_proposal(start):
    draft_length = start(speculative_method="auto", speculative_tokens=7)
    run(draft_length, 4, [0.85, 0.8, 0.0, 0.0, 0.0, 0.0, 0.0])
    choices = draft_length.choose(Counter([GOOD, (0.5, 0.2), ()]), 3, 3)
    assert [choice[:2] for choice in choices.values()] == [(7, True), (2, False), (2, False)]
