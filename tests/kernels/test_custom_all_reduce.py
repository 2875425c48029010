"""All ranks in one process. tests/models/test_custom_all_reduce.py has them wait for each other."""

import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import AllReduceBuffers
from glm_ray.kernels.triton import backend as gpu
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, normal


@pytest.mark.parametrize("ops", [gpu, reference], ids=["kernel", "twin"])
@pytest.mark.parametrize("ranks", [2, 8])
def test_ranks_that_are_a_call_ahead_overwrite_nothing(ops, ranks):
    row = normal(320)
    blocks = [
        torch.zeros(AllReduceBuffers.size_bytes(4, ranks, row), dtype=torch.uint8, device=DEVICE) for _ in range(ranks)
    ]
    last, *others = (AllReduceBuffers.within(blocks, rank, 4, row)._replace(patience=0) for rank in range(ranks))
    for query_lens in ([1, 4], [3, 3], [4, 2]):
        calls = [normal(ranks, rows, 320) for rows in query_lens]
        for all_reduce_buffers in others:
            for parts in calls:
                ops.one_shot_all_reduce(parts[all_reduce_buffers.rank].clone(), all_reduce_buffers)
        for parts in calls:
            assert torch.equal(ops.one_shot_all_reduce(parts[0].clone(), last), sum(parts.float().unbind()).to(DTYPE))
