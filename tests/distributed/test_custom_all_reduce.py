"""The one-shot all-reduce between processes, on one GPU if there is one. Run as a program, this is one of them."""

import logging
import os
import random
import subprocess
import sys
import time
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
from tests.support.server import ROOT

pytestmark = [pytest.mark.gpu] * ON_GPU  # so that `-m gpu` has it too

HIDDEN = 6144 if ON_GPU else 384
ROW_COUNTS = [1, 1, 5, 1, 32, 2, 5, 5, 1, 3, 1, 1]
PATHS = {"kernels": gpu} if ON_GPU else {"kernels": gpu, "twins": reference}
BLOCKS = []


def operands(ranks):
    """Every rank's parts of each call, a residual for each, and a norm's weight."""
    torch.manual_seed(0)
    return [(normal(ranks, rows, HIDDEN), normal(rows, HIDDEN)) for rows in ROW_COUNTS], normal(HIDDEN)


def straggle():
    time.sleep(random.choice([0, 0, 0.1]))


def open_with(group, ops, path):
    """No block is freed: another rank may still write to it, and torch would hand it out again on some ranks only."""
    allocate = custom_all_reduce._allocate_on_gpu
    with patch.object(
        custom_all_reduce, "_allocate_on_gpu", lambda *given: BLOCKS.append(allocate(*given)) or BLOCKS[-1]
    ):
        return custom_all_reduce.open_custom_all_reduce(group, ops, normal(HIDDEN), path)


def sums_with_stragglers(group, ops, path):
    """The first and the last of four rounds, each with twice the parts. On a GPU, the later ones replay a graph."""
    all_reduce_buffers, (calls, weight) = open_with(group, ops, path), operands(group.size)
    all_reduce_buffers.counts[group.rank].fill_(2**31 - 4)  # about to wrap around
    group.all_reduce(normal(1)).item()

    def run():
        results = []
        for index, (parts, residual) in enumerate(calls):
            straggle()
            part, residual = parts[group.rank].clone(), residual.clone()
            if index % 3:
                plain, rows = ops.all_reduce_add_rms_norm(residual, part, weight, 1e-5, 128, all_reduce_buffers)
                results.append([residual, plain, dequantise(*rows)])
            else:
                results.append([ops.one_shot_all_reduce(part, all_reduce_buffers)])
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
        "wrong": spoilt(one_shot_all_reduce=lambda *given: ops.one_shot_all_reduce(*given) + 1),
        "unnormed": spoilt(all_reduce_add_rms_norm=forget_the_norm),
        "silent": spoilt(one_shot_all_reduce=lambda part, _: part),
        "broken": spoilt(all_reduce_add_rms_norm=refuse),
    }
    with patch.dict(custom_all_reduce._CHECK_PATIENCE, cpu=5000):
        opened = {name: open_with(group, each, f"{folder}/{name}") for name, each in faults.items()}
    name = "_allocate_on_gpu" if ON_GPU else "_map_files"
    with patch.object(custom_all_reduce, name, refuse if group.rank == 1 else getattr(custom_all_reduce, name)):
        return opened | {"unmapped": open_with(group, ops, f"{folder}/unmapped")}


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("peers"), request.param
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
            plain, rows = reference.add_rms_norm(residual, expected, weight, 1e-5, 128)
            assert_near(normed[0], plain, 4e-3)
            assert_near(normed[1], dequantise(*rows), 0.03)
        assert torch.equal(total, residual if normed else expected)
    for rank in ranks[1:]:
        torch.testing.assert_close(rank[path][factor], ranks[0][path][factor], rtol=0, atol=0)


def test_a_fault_on_one_rank_leaves_all_with_the_collective_and_is_named(ranks):
    for rank in ranks:
        assert list(rank["faulty"].values()) == [None] * 5 and rank["afterwards"] == len(ranks)
    first, second = (
        [line.partition(": ")[2] for line in rank["log"].splitlines() if "can't be used" in line] for rank in ranks[:2]
    )
    wrong, elsewhere = "its sums of 1 rows were wrong, or did not come", "it failed on rank 1"
    assert first == [elsewhere, elsewhere, wrong, elsewhere, elsewhere]
    assert second == [wrong, wrong, wrong, "no room", "no room"]


if __name__ == "__main__":
    folder, own = sys.argv[1], Group(int(sys.argv[3]), int(sys.argv[2]))
    logging.getLogger("ray.serve").addHandler(logging.FileHandler(f"{folder}/{own.rank}.log"))
    mend_interpreter()
    torch.set_num_threads(1)
    share_gpu_between_ranks(own.rank)
    own.connect(f"{folder}/meeting", torch.empty(0, device=DEVICE).device, 300)
    own.join()
    outcome = {name: sums_with_stragglers(own, ops, f"{folder}/{name}") for name, ops in PATHS.items()}
    outcome |= {"faulty": faulty(own, folder), "afterwards": own.all_reduce(torch.ones(1, device=DEVICE)).item()}
    torch.save(outcome, f"{folder}/{own.rank}")
    torch.distributed.destroy_process_group()
