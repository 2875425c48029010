"""Log-probabilities of a prompt's own tokens. Logits are made for a few rows at a time, so scratch stays bounded."""

import numpy as np
import torch
from torch import Tensor

from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import upload
from glm_ray.models.interface import Model

ROWS_AT_ONCE = 64


def score(model: Model, hidden: Tensor, step: SchedulerOutput, vocab_size: int) -> Tensor:
    """Rows of `Token.prompt_scores`, with the step's number of alternatives. Every rank takes part."""
    rows, targets = upload(np.array([step.scored_indices, step.scored_token_ids], np.int64), hidden.device)
    width = min(step.top_logprobs, vocab_size)
    scores = hidden.new_empty((len(rows), 1 + width, 2), dtype=torch.float32)
    buffer = scores.new_empty((min(len(rows), ROWS_AT_ONCE), model.logits_width))
    for own_rows, own_targets, out in zip(*(x.split(ROWS_AT_ONCE) for x in (rows, targets, scores)), strict=True):
        model.project(hidden.index_select(0, own_rows), buffer[: len(out)])
        logits = buffer[: len(out), :vocab_size]
        logits -= logits.amax(1, keepdim=True)
        normalisers = logits.exp().sum(1, keepdim=True).log()
        chosen, top = logits.gather(1, own_targets[:, None]), logits.topk(width)
        out[:, :, 1] = torch.cat([chosen, top.values], 1) - normalisers
        out[:, 1:, 0] = top.indices
        out[:, 0, 0] = logits.ge_(chosen).sum(1)
    return scores
