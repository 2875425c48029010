"""The router's choice of experts. With groups, a group's score is the sum of its two best experts'."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from glm_ray.kernels.interface import Routing


def _best(scores: Tensor, count: int) -> Tensor:
    """Indexes of the largest, ties going to the lower index so that all ranks agree."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def grouped_top_k(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(-1)
    choice = scores + bias
    if routing.num_groups > 1:
        groups = choice.unflatten(-1, (routing.num_groups, -1))
        kept = _best(groups.topk(2).values.sum(-1), routing.kept_groups)
        dropped = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
        choice = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    expert_ids = _best(choice, routing.top_k)
    weights = scores.gather(1, expert_ids)
    if routing.renormalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    expert_ids, weights = expert_ids.int(), weights * routing.factor
    if routing.adds_shared:
        return pad(expert_ids, (0, 1), value=logits.shape[1]), pad(weights, (0, 1), value=1)
    return expert_ids, weights
