"""The one-shot all-reduce between processes, on one GPU if there is one. Run as a program, this is one of them."""

import logging
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from glm_ray.distributed import custom_all_reduce
from glm_ray.distributed.group import Group
from glm_ray.kernels import reference
from glm_ray.kernels.reference.quantise import dequantise
from glm_ray.kernels.triton import backend as gpu
from glm_ray.tools.doctor.interpreter import mend_interpreter
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, ON_GPU, normal
from glm_ray.worker.gpu_device import share_gpu_between_ranks
from tests.support.kernels import assert_near

pytestmark = [pytest.mark.gpu] if ON_GPU else []  # so that `-m gpu` has it too

ROOT = Path(__file__).parents[2]
HIDDEN = 6144 if ON_GPU else 384
TOKEN_COUNTS = [1, 1, 5, 1, 32, 2, 5, 5, 1, 3, 1, 1] if ON_GPU else [1, 1, 5, 1, 2, 5]
PATHS = {"kernels": gpu} if ON_GPU else {"kernels": gpu, "reference": reference}
BLOCKS = []


def operands(ranks):
    """Every rank's parts of each call, a residual for each, and a norm's weight."""
    torch.manual_seed(0)
    return [(normal(ranks, count, HIDDEN), normal(count, HIDDEN)) for count in TOKEN_COUNTS], normal(HIDDEN)


def straggle():
    time.sleep(random.choice([0, 0, 0.1]))


def open_with(group, ops, path):
    """No block is freed: another rank may still write to it, and torch would hand it out again on some ranks only."""
    allocate = custom_all_reduce._allocate_on_gpu
    with patch.object(
        custom_all_reduce, "_allocate_on_gpu", lambda *arguments: BLOCKS.append(allocate(*arguments)) or BLOCKS[-1]
    ):
        return custom_all_reduce.open_custom_all_reduce(group, ops, normal(HIDDEN), path)


def sums_with_stragglers(group, ops, path):
    """The first and the last of four rounds, each with twice the parts. On a GPU, the later ones replay a graph."""
    buffers, (calls, weight) = open_with(group, ops, path), operands(group.size)
    buffers.counts[group.rank].fill_(2**31 - 4)  # about to wrap around
    group.all_reduce(normal(1)).item()

    def run():
        results = []
        for index, (parts, residual) in enumerate(calls):
            straggle()
            part, residual = parts[group.rank].clone(), residual.clone()
            if index % 3:
                plain, quantised = ops.all_reduce_add_rms_norm(residual, part, weight, 1e-5, 128, buffers)
                results.append([residual, plain, dequantise(*quantised)])
            else:
                results.append([ops.one_shot_all_reduce(part, buffers)])
        return results

    first = run()
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            last = run()
    for _ in range(3):
        for parts, _ in calls:
            parts *= 2
        straggle()
        if ON_GPU:
            graph.replay()
        else:
            last = run()
    return {1: first, 8: last}


def faulty(group, folder):
    """Each fault is on rank 1 alone."""

    def spoilt(**changes):
        return SimpleNamespace(**vars(ops) | changes) if group.rank == 1 else ops

    def refuse(*_):
        raise OSError("no room")

    def forget_the_norm(residual, *rest):
        return residual, ops.all_reduce_add_rms_norm(residual, *rest)[1]

    ops = gpu if ON_GPU else reference
    faults = {
        "wrong": spoilt(one_shot_all_reduce=lambda *arguments: ops.one_shot_all_reduce(*arguments) + 1),
        "unnormed": spoilt(all_reduce_add_rms_norm=forget_the_norm),
        "silent": spoilt(one_shot_all_reduce=lambda part, _: part),
        "broken": spoilt(all_reduce_add_rms_norm=refuse),
    }
    with patch.dict(custom_all_reduce._CHECK_PATIENCE, cpu=5000):
        opened = {name: open_with(group, faulty_ops, f"{folder}/{name}") for name, faulty_ops in faults.items()}
    name = "_allocate_on_gpu" if ON_GPU else "_map_files"
    with patch.object(custom_all_reduce, name, refuse if group.rank == 1 else getattr(custom_all_reduce, name)):
        return opened | {"unmapped": open_with(group, ops, f"{folder}/unmapped")}


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=[] if ON_GPU else pytest.mark.full)])
def ranks(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("all-reduce"), request.param
    options = {"cwd": ROOT, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}}
    command = [sys.executable, "-m", "tests.distributed.test_custom_all_reduce", str(folder), str(size)]
    processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(size)]
    try:
        assert [process.wait(400) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / str(rank)) | {"log": (folder / f"{rank}.log").read_text()} for rank in range(size)]


@pytest.mark.parametrize("factor", [1, 8])
@pytest.mark.parametrize("path", PATHS)
def test_every_rank_gets_the_bits_of_one_that_adds_alone(ranks, path, factor):
    calls, weight = operands(len(ranks))
    for (parts, residual), (total, *normed) in zip(calls, ranks[0][path][factor], strict=True):
        expected = sum((parts * factor).float().unbind()).to(DTYPE)
        if normed:
            plain, quantised = reference.add_rms_norm(residual, expected, weight, 1e-5, 128)
            assert_near(normed[0], plain, 4e-3)
            assert_near(normed[1], dequantise(*quantised), 0.03)
        assert torch.equal(total, residual if normed else expected)
    for rank in ranks[1:]:
        torch.testing.assert_close(rank[path][factor], ranks[0][path][factor], rtol=0, atol=0)


def test_a_fault_on_one_rank_leaves_all_with_the_collective_and_is_named(ranks):
    for rank in ranks:
        assert list(rank["faulty"].values()) == [None] * 5 and rank["afterwards"] == len(ranks)
    first, second = (
        [line.partition(": ")[2] for line in rank["log"].splitlines() if "can't be used" in line] for rank in ranks[:2]
    )
    wrong, elsewhere = "its sums of 1 tokens were wrong, or did not come", "it failed on rank 1"
    assert first == [elsewhere, elsewhere, wrong, elsewhere, elsewhere]
    assert second == [wrong, wrong, wrong, "no room", "no room"]


if __name__ == "__main__":
    folder, group = sys.argv[1], Group(int(sys.argv[3]), int(sys.argv[2]))
    logging.getLogger("ray.serve").addHandler(logging.FileHandler(f"{folder}/{group.rank}.log"))
    mend_interpreter()
    torch.set_num_threads(1)
    share_gpu_between_ranks(group.rank)
    group.connect(f"{folder}/meeting", torch.empty(0, device=DEVICE).device, 300)
    group.join()
    outcome = {name: sums_with_stragglers(group, ops, f"{folder}/{name}") for name, ops in PATHS.items()}
    outcome |= {"faulty": faulty(group, folder), "afterwards": group.all_reduce(torch.ones(1, device=DEVICE)).item()}
    torch.save(outcome, f"{folder}/{group.rank}")
    torch.distributed.destroy_process_group()
