"""Choices of experts or positions that are so close that float32 rounding makes them, and either way is right."""

import torch
from torch.overrides import TorchFunctionMode

MARGIN = 1e-5


class Ties(TorchFunctionMode):
    """Counts the rows of every top-k whose last winner is ahead by under MARGIN. Those numbered in `reverse` lose."""

    def __init__(self, reverse=()):
        super().__init__()
        self.count, self._reverse = 0, reverse

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.topk, torch.Tensor.topk):
            return self._top_k(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _top_k(self, scores, k, dim=-1, sorted=True):
        assert dim == -1
        if k == scores.shape[-1]:
            return scores.topk(k)
        values, indices = scores.topk(k + 1)
        is_masked = values[..., k] == torch.finfo(values.dtype).min
        for row in map(tuple, ((values[..., k - 1] - values[..., k] < MARGIN) & ~is_masked).nonzero()):
            if self.count in self._reverse:
                values[row][k - 1], indices[row][k - 1] = values[row][k], indices[row][k]
            self.count += 1
        return torch.return_types.topk((values[..., :k], indices[..., :k]))
