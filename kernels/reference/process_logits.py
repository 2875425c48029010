"""Rows of logits with a repetition penalty and a mask of allowed tokens."""

import torch
from torch import Tensor


def process_logits(logits: Tensor, choices: Tensor, penalties: Tensor, sets: Tensor) -> Tensor:
    """`choices` [rows, 3] names a row of `logits`, and the rows of `sets` with its allowed and its repeated tokens.

    A negative one stands for all tokens allowed, or none repeated. `sets` is int32, with a bit for each token.
    """
    ids = torch.arange(logits.shape[1], device=logits.device)
    flags = (sets[:, ids // 32] >> (ids % 32)) & 1 != 0
    (rows, allowed, repeated), penalties = choices.T, penalties[:, None]
    x = logits[rows]
    x = torch.where(flags[repeated] & (repeated >= 0)[:, None], torch.where(x > 0, x / penalties, x * penalties), x)
    return x.masked_fill(~flags[allowed] & (allowed >= 0)[:, None], -torch.inf)
