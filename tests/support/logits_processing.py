"""What logits processors should give, worked out plainly from the oracle's logits."""

import re
from collections import Counter

import numpy as np
import torch
from llguidance import LLTokenizer

from glm_ray.sampling.logits_processors import LogitsProcessors
from tests.support.checkpoints import byte_tokenizer
from tests.support.families import EOS_IDS

GRAMMAR = 'start: /[a-f]{12}/ "=" /[0-9]{12}/'


def processors():
    return LogitsProcessors(301, LLTokenizer(byte_tokenizer().to_str(), 301, EOS_IDS))


def follows_grammar(token_ids):
    return token_ids[-1] in EOS_IDS and re.fullmatch("[a-f]{12}=[0-9]{12}", byte_tokenizer().decode(token_ids))


@torch.no_grad()
def greedy_choices(model, prompt, output, logits_processing, stop_token_ids=()):
    """The token that each position of `output` should have, given those before it."""
    choices = []
    all_logits = model.oracle(torch.tensor([prompt + output[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
    for index, logits in enumerate(all_logits):
        for token_id in set(prompt + output[:index]):
            logits[token_id] *= logits_processing.repetition_penalty ** (-1 if logits[token_id] > 0 else 1)
        for token_id, count in Counter(output[:index]).items():
            logits[token_id] -= logits_processing.presence_penalty + count * logits_processing.frequency_penalty
        for token_id, bias in logits_processing.logit_bias.items():
            logits[token_id] += bias
        if index < logits_processing.min_tokens:
            logits[list(stop_token_ids)] = -torch.inf
        choices.append(int(logits.argmax()))
    return choices


def scores_of(token, prompt):
    return np.frombuffer(token.prompt_scores, np.float32).reshape(len(prompt) - 1, -1, 2)


def assert_same_scores(request, *outputs):
    """Rounding may order two equally likely tokens either way, so a rare rank or alternative may differ."""
    found, expected = (scores_of(tokens[request.id][0], request.prompt) for tokens in outputs)
    np.testing.assert_allclose(found[..., 1], expected[..., 1], atol=1e-4)
    np.testing.assert_allclose(found[:, 0, 0], expected[:, 0, 0], atol=1)
    assert (found[..., 0] == expected[..., 0]).mean() > 0.95
