"""An overlapped pass against the plain one, between processes: over gloo in float32, and over NCCL on one GPU.

Run as a program, this is one of the ranks.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from glm_ray.config.model_files import read_config
from glm_ray.config.parallel import MIN_OVERLAPPED_TOKENS, FastPaths
from glm_ray.config.settings import Settings
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.runtime.launch import on_compilation
from glm_ray.models import glm5_next, glm_moe_dsa
from glm_ray.models.layers.attention import context_parallel, indexer
from glm_ray.models.overlap import cut_in_halves
from glm_ray.replica.process_executor import ONE_HOST
from glm_ray.worker import base_runner
from glm_ray.worker.worker import Worker
from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.engines import gpu_config
from tests.support.families import FAMILIES, MLA_FAMILIES, full_unless
from tests.support.packed import PACKED_WIDTHS
from tests.support.server import ROOT

CPU_SIZES = {"device": "cpu", "dtype": "float32", "page_size": 16, "max_prefill_tokens": 128, "max_model_len": 160}
GPU_SIZES = {"device": "cuda", "dtype": "bfloat16", "page_size": 64, "max_prefill_tokens": 12800}
GPU_SIZES |= {"max_model_len": 24704, "shards_per_gpu": 16, "host_cache_gib": 0}


def steps_of(settings, least):
    """Two steps of at least `least` tokens that the ranks don't divide, and a decode step that reads their cache.

    The second has a first token, a short chunk and a long one with a past. On the CPU a third has three equal chunks.
    """
    pages = settings.max_model_len // settings.page_size
    tables = [(slot, 0, list(range(slot, 3 * pages, 3))[::-1]) for slot in range(3)]
    first, second, zeroed = least + 13, least + 18, [(slot, None) for slot in range(3)]
    lengths = [1, 6, first + second]
    steps = [
        SchedulerOutput([], tables, [0], [first], [first], 0, random_prompt(first), 1, zeroed),
        SchedulerOutput([], [], [2, 1, 0], [1, 6, second], lengths, 0, random_prompt(second + 7, 1), 1),
        SchedulerOutput([], [], [2, 1, 0], [1, 1, 1], [length + 1 for length in lengths], 0, random_prompt(3), 1),
    ]
    if settings.device == "cpu":
        lengths = [length + 16 for length in lengths]
        steps.append(SchedulerOutput([], [], [2, 1, 0], [15] * 3, lengths, 0, random_prompt(45, 2), 1))
    return steps


def plan_a_half_by_position(parallel, host_metadata, plan=context_parallel.ContextParallel.plan):
    """Of several equal chunks only the last goes by token, as if the others had long pasts."""
    plan(parallel, host_metadata)
    if parallel.goes_by_token and len(set(host_metadata.query_lens)) == 1:
        parallel.plan_by_token(host_metadata, first_sequence=len(host_metadata.query_lens) - 1)


def hidden_states(worker, steps):
    """Of every token of the steps."""
    model, states = worker._model, []

    def forward(batch):
        states.append(type(model).forward(model, batch))
        return states[-1]

    model.forward = forward
    for step in steps:
        worker.runner.launch(step).wait()
    return torch.cat(states).cpu()


def run_rank(rank, folder):
    cases, results, group = json.loads((folder / "cases").read_text()), [], None
    for args in cases:
        settings = Settings.parse(args | {"mode": "colocated", "max_num_seqs": 3})
        settings = settings.model_copy(update={"max_total_tokens": 3 * settings.max_model_len})
        device, least = torch.empty(0, device=settings.device).device, MIN_OVERLAPPED_TOKENS
        if device.type == "cpu":
            least = base_runner.MIN_OVERLAPPED_TOKENS = 40
            context_parallel._MAX_UNPLANNED_TOKENS, context_parallel._EXCHANGED_TOKENS = 8, 4
            context_parallel.ContextParallel.plan = plan_a_half_by_position
            indexer._MIN_PICKED_TOKENS = 1
            glm_moe_dsa.GATHERED_TOKENS = glm5_next.GATHERED_TOKENS = 64
        worker = Worker(settings, read_config(Path(settings.model)), "decode", rank, device, lambda _: None)
        worker.plan(worker.measure(settings))
        if group:
            worker.context = replace(worker.context, group=group)
        else:
            worker.connect(str(folder / "meeting"), FastPaths(overlap_all_reduce=True))
        group, exchanges = worker.group, worker.group.exchanges
        worker.context.context_group.connect_within(group, 120)
        worker.load(Path(settings.model))
        worker.allocate(worker.join())
        worker.runner.decode_graphs._captured.clear()  # so that the decode step calls the model too
        on_compilation((compiled := []).append)
        reserved_bytes, started = torch.cuda.memory_reserved(), exchanges._num_started
        overlapped, again = (hidden_states(worker, steps_of(settings, least)) for _ in range(2))
        facts = list(compiled), torch.cuda.memory_reserved() - reserved_bytes, exchanges._num_started - started
        group.exchanges = None
        results.append((hidden_states(worker, steps_of(settings, least)), overlapped, again, *facts))
        group.exchanges = exchanges
    torch.save(results, folder / str(rank))
    wait_until(lambda: all((folder / str(rank)).exists() for rank in range(group.size)), "the others to need no link")


def compare(folder, ranks, cases):
    """Yields each case's plain and overlapped hidden states, once it has checked what must hold to the bit."""
    (folder / "cases").write_text(json.dumps([case | {"tensor_parallel_size": ranks} for case in cases]))
    command = [sys.executable, "-m", "tests.distributed.test_overlap", str(folder)]
    processes = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=os.environ | ONE_HOST) for rank in range(ranks)]
    try:
        assert [process.wait(600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    for by_rank in zip(*(torch.load(folder / str(rank)) for rank in range(ranks)), strict=True):
        plain, overlapped, *_ = by_rank[0]
        for _, first, again, late_compilations, new_bytes, num_exchanges in by_rank:
            assert torch.equal(first, overlapped) and torch.equal(again, overlapped)
            assert num_exchanges > 0 and not late_compilations
            assert new_bytes <= 64 * 2**20  # the hidden states that the test keeps
        yield plain.float(), overlapped.float()


def assert_plain_results(folder, ranks, cases):
    for plain, overlapped in compare(folder, ranks, [CPU_SIZES | case for case in cases]):
        torch.testing.assert_close(overlapped, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [full_unless(ranks == 2, ranks) for ranks in (2, 4, 8)])
def test_every_family_gets_the_plain_result_over_gloo(checkpoint, tmp_path, ranks):
    dividing = {"glm_moe_dsa": ranks}
    cases = [
        {"model": str(checkpoint(None, family).folder), "context_parallel_size": dividing.get(family, 1)}
        for family in FAMILIES
    ]
    assert_plain_results(tmp_path, ranks, cases)


@pytest.mark.full
def test_any_division_of_the_cache_and_packed_weights_get_the_plain_result(checkpoint, tmp_path):
    cases = [
        {"model": str(checkpoint(None, family).folder), "context_parallel_size": size}
        for family in MLA_FAMILIES
        for size in (1, 2, 4)
    ]
    assert_plain_results(tmp_path, 4, [*cases, {"model": str(checkpoint("nvfp4", **PACKED_WIDTHS).folder)}])


@pytest.mark.full
def test_fp8_activations_and_routes_travel_whole(checkpoint, tmp_path):
    """Two parts have one sum in any order. The second model's shared expert needs its input unquantised."""
    models = [checkpoint("channel"), checkpoint("block", unquantised=("shared_experts",))]
    models += [checkpoint("block", family) for family in MLA_FAMILIES]
    cases = [CPU_SIZES | {"model": str(model.folder), "dtype": "bfloat16"} for model in models]
    for plain, overlapped in compare(tmp_path, 2, cases):
        assert ((overlapped - plain).norm(dim=1) / plain.norm(dim=1)).mean() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "quantisation", "values"),
    [
        ("glm4_moe", "channel", {}),
        ("glm4_moe_lite", None, {}),
        ("glm_moe_dsa", "block", {"context_parallel_size": 2, "kv_cache_dtype": "fp8"}),
        ("glm5_next", "block", {}),
    ],
    ids=FAMILIES,
)
def test_two_ranks_on_one_gpu_get_the_plain_result(checkpoint, tmp_path, family, quantisation, values):
    """Two parts have one sum in any order, and a kernel gives a token the same bits wherever it lies in a long step."""
    model = checkpoint(quantisation, **gpu_config(family) | {"max_position_embeddings": 24704})
    case = GPU_SIZES | values | {"model": str(model.folder)}
    [(plain, overlapped)] = compare(tmp_path, 2, [case])
    assert torch.equal(overlapped, plain)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_halves_cover_the_step_and_the_ranks_divide_the_second(ranks):
    for num_tokens in range(MIN_OVERLAPPED_TOKENS, MIN_OVERLAPPED_TOKENS + 20):
        first, second = (range(num_tokens)[half] for half in cut_in_halves(num_tokens, ranks))
        assert [*first, *second] == list(range(num_tokens))
        assert len(second) % ranks == 0 and 0 <= len(second) - len(first) < 2 * ranks


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_rank(int(sys.argv[2]), Path(sys.argv[1]))
    os._exit(0)  # NCCL can hang as the interpreter shuts down
