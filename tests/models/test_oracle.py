"""The comparison with transformers forgives a choice that rounding makes, and nothing else."""

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.ties import Ties


def test_a_near_tie_may_go_either_way(checkpoint):
    model, prompt = checkpoint("block", "glm5_next"), random_prompt(80)  # two experts of one token are 1e-7 apart
    logprobs = []
    for ties in (Ties(), Ties(reverse=[0])):
        with ties:
            best = model.logprobs(prompt, [0]).max(-1)
        model.assert_greedy(prompt, best.indices.tolist(), best.values.tolist())
        with pytest.raises(AssertionError):
            model.assert_greedy(prompt, best.indices.tolist(), (best.values + 0.002).tolist())
        logprobs.append(best.values.item())
    assert abs(logprobs[0] - logprobs[1]) > 0.01
