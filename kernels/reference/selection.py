"""DSA's exact choice of each token's best pools."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, Selection
from glm_ray.kernels.reference.mla import slot_mapping_of


def select_best(
    scores: Tensor, metadata: AttentionMetadata, selection: Selection, first_token: int, page_size: int
) -> None:
    tokens, count = slice(first_token, first_token + len(scores)), selection.slot_mapping.shape[1]
    seen = (metadata.positions[tokens, None] + 1) // selection.pool
    visible = scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= seen, -torch.inf)
    best = visible.argsort(dim=1, descending=True, stable=True)[:, :count].sort(1).values
    selection.slot_mapping[tokens] = slot_mapping_of(metadata, tokens, best * selection.pool, page_size)
