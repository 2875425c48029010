"""All ranks in one process. tests/distributed/test_custom_all_reduce.py has them wait for each other."""

import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import AllReduceBuffers
from glm_ray.kernels.triton import backend as gpu
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, normal


@pytest.mark.parametrize("ops", [gpu, reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("ranks", [2, 8])
def test_ranks_that_are_a_call_ahead_overwrite_nothing(ops, ranks):
    token = normal(320)
    blocks = [
        torch.zeros(AllReduceBuffers.size_bytes(4, ranks, token), dtype=torch.uint8, device=DEVICE)
        for _ in range(ranks)
    ]
    last, *others = (AllReduceBuffers.within(blocks, rank, 4, token)._replace(patience=0) for rank in range(ranks))
    for token_counts in ([1, 4], [3, 3], [4, 2]):
        calls = [normal(ranks, tokens, 320) for tokens in token_counts]
        for buffers in others:
            for parts in calls:
                ops.one_shot_all_reduce(parts[buffers.rank].clone(), buffers)
        for parts in calls:
            assert torch.equal(ops.one_shot_all_reduce(parts[0].clone(), last), sum(parts.float().unbind()).to(DTYPE))
