"""Which drafts of a verify step are kept.

A sequence with L tokens in its cache verifies its last sample and k drafts, at positions L to L + k, and samples after
each. A draft is accepted if it is the very token that was sampled there. Sampling noise depends on seed and position
alone, so the output is what it would be without drafts, sampled or greedy. Drafts are drawn with that same noise, which
makes them agree about as often as the two distributions do.

Rejected tokens lie past the sequence's length in its pages, and are overwritten before anything reads them.
"""

import torch
from torch import Tensor


def count_accepted(token_ids: Tensor, sampled_ids: Tensor, may_stay: Tensor) -> Tensor:
    """How many drafts each sequence has before its first wrong one.

    All are [sequences, 1 + drafts]: the tokens that were verified, the sample after each, and which may be kept.
    """
    is_right = may_stay[:, 1:] & (token_ids[:, 1:] == sampled_ids[:, :-1])
    return is_right.cumprod(1).sum(1, dtype=torch.int32)
