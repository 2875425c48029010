"""The scores of DSA's indexer: a weighted sum over heads of relu(query . key)."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, Selection


def index_scores(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    metadata: AttentionMetadata,
    selection: Selection,
    first_token: int,
    scores: Tensor,
    one_sequence: bool,
) -> None:
    batch_tokens = len(scores) if one_sequence else 1
    for start in range(0, len(scores), batch_tokens):
        tokens = slice(first_token + start, first_token + start + batch_tokens)
        seen = (int(metadata.positions[tokens.stop - 1]) + 1) // selection.pool
        pages = metadata.page_tables[metadata.slots[tokens.start], : seen // keys.shape[1] + 1]
        sequence_keys = keys[pages].flatten(0, 1)[:seen].float()
        total = scores[start : start + batch_tokens, :seen].zero_()
        for head in range(q.shape[1]):
            total.addcmul_(torch.relu(q[tokens, head].float() @ sequence_keys.T), weights[tokens, head, None])
