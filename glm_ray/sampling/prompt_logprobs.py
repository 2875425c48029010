"""Log-probabilities of a prompt's own tokens. Logits are made for a few tokens at a time, so scratch stays bounded."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import upload

SCORED_TOKENS_AT_ONCE = 64


def score_prompt_tokens(
    step: SchedulerOutput, hidden: Tensor, compute_logits: Callable[[Tensor], Tensor], vocab_size: int
) -> Tensor:
    """[scored tokens, 1 + alternatives, 2], as in `Token.prompt_scores`.

    First come the rank and the log-probability of the prompt's token, and then the id and the log-probability of each
    alternative. Every rank must call it, since `compute_logits` has a collective.
    """
    indices, target_ids = upload(np.array([step.scored_indices, step.scored_token_ids], np.int64), hidden.device)
    num_alternatives = min(step.top_logprobs, vocab_size)
    scores = hidden.new_empty((len(indices), 1 + num_alternatives, 2), dtype=torch.float32)
    for start in range(0, len(indices), SCORED_TOKENS_AT_ONCE):
        piece = slice(start, start + SCORED_TOKENS_AT_ONCE)
        logits = compute_logits(hidden.index_select(0, indices[piece]))
        logits -= logits.amax(1, keepdim=True)
        normalisers = logits.exp().sum(1, keepdim=True).log()
        target_logits = logits.gather(1, target_ids[piece, None])
        top = logits.topk(num_alternatives)
        scores[piece, :, 1] = torch.cat([target_logits, top.values], 1) - normalisers
        scores[piece, 1:, 0] = top.indices
        scores[piece, 0, 0] = logits.ge_(target_logits).sum(1)
    return scores
