"""Two processes, on one GPU if there is one, divide an indexer's tokens. Run as a program, this is one of them."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from glm_ray.distributed.group import Group
from glm_ray.kernels.interface import FP8
from glm_ray.kernels.runtime.dispatch import backend_for
from glm_ray.models.layers.attention.selector import Selector
from glm_ray.tools.doctor.operands import DEVICE, ON_GPU, RandomStep, normal
from glm_ray.worker.gpu_device import share_gpu_between_ranks
from tests.support.server import ROOT

# On CPU, `make test` checks the same with ranks as threads, in test_splits.py.
pytestmark = pytest.mark.gpu if ON_GPU else pytest.mark.full


def select(group):
    torch.manual_seed(0)
    count, step = (
        (2048, RandomStep([(1, 3000), (9001, 30000)], 64)) if ON_GPU else (16, RandomStep([(1, 30), (41, 90)]))
    )
    config = SimpleNamespace(pool_tokens=1, index_topk=count, max_position_embeddings=30000)
    context = SimpleNamespace(config=config, ops=backend_for(DEVICE), device=DEVICE, group=group)
    selector, q = Selector(context), normal(step.num_tokens, 32, 128).to(FP8)
    selector.plan(step.host_metadata)
    selected = selector.select(step.paged(128, FP8), step.metadata, q, normal(step.num_tokens, 32, dtype=torch.float32))
    return selected, sum(len(scoring.scores) for scoring in selector._passes)


def test_two_ranks_select_exactly_what_one_does(tmp_path):
    options = {"cwd": ROOT, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}}
    command = [sys.executable, "-m", "tests.models.test_selection_between_ranks", str(tmp_path)]
    ranks = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        expected, all_tokens = select(Group())
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        selected, scored_tokens = torch.load(tmp_path / rank)
        assert torch.equal(selected, expected) and scored_tokens == all_tokens // 2 + 1


if __name__ == "__main__":
    folder, group = sys.argv[1], Group(int(sys.argv[2]), 2)
    share_gpu_between_ranks(group.rank)
    group.connect(f"{folder}/meeting", torch.empty(0, device=DEVICE).device, 120)
    group.join()
    torch.save(select(group), f"{folder}/{group.rank}")
    torch.distributed.destroy_process_group()
