"""Rows of logits with a repetition penalty and a mask of allowed tokens."""

import torch
from torch import Tensor


def process_logits(logits: Tensor, choices: Tensor, penalties: Tensor, sets: Tensor) -> Tensor:
    ids = torch.arange(logits.shape[1], device=logits.device)
    flags = (sets[:, ids // 32] >> (ids % 32)) & 1 != 0
    (rows, allowed, repeated), penalties = choices.T, penalties[:, None]
    x = logits[rows]
    x = torch.where(flags[repeated] & (repeated >= 0)[:, None], torch.where(x > 0, x / penalties, x * penalties), x)
    return x.masked_fill(~flags[allowed] & (allowed >= 0)[:, None], -torch.inf)
