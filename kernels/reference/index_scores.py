"""The indexer's scores."""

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
    """Fill scores [rows, keys] for the step's rows from `first_token` on.

    Scores are undefined past the complete pools that a row sees, and in a row that needs no selection.
    """
    step = len(scores) if one_sequence else 1
    for start in range(0, len(scores), step):
        rows = slice(first_token + start, first_token + start + step)
        seen = (int(metadata.positions[rows.stop - 1]) + 1) // selection.pool
        pages = metadata.page_tables[metadata.slots[rows.start], : seen // keys.shape[1] + 1]
        own = keys[pages].flatten(0, 1)[:seen].float()
        total = scores[start : start + step, :seen].zero_()
        for head in range(q.shape[1]):
            total.addcmul_(torch.relu(q[rows, head].float() @ own.T), weights[rows, head, None])
