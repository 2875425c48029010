"""Checks the memory plan on one GPU: python -m benchmarks.memory MODEL[:GIB] ...

Each model starts in a process of its own, with the default budget or with so many GiB (at most half the GPU), and is
flooded until its pool overflows. Its peak is what the GPU gets back when the process ends, plus what torch had already
given back. The exit status is non-zero if a plan is more than 3% off, if a pool was not filled, or if anything failed,
compiled or leaked.
"""

import argparse
import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pynvml

from benchmarks.slices import SLICES, write_config
from glm_ray.config.settings import Settings
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import MAX_TOP_LOGPROBS, Request, Sampling
from glm_ray.memory.sizing import GIB, MIB
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from glm_ray.worker.worker import Worker

_MAX_MODEL_LEN = 65536
_TOLERANCE = 0.03


class Flood(NamedTuple):
    items: dict[str, int]
    torch_bytes: int  # that torch holds at the end
    returned_bytes: int  # that torch held at its peak, and has given back
    grown_bytes: int  # that torch took from the GPU after the preflight
    leaked_bytes: int
    fullest: float  # the largest share of the pool that was in use
    preemptions: int
    compilations: int


def worst_requests(limits: Limits, vocab_size: int) -> list[Request]:
    """The longest prompt, all on the same experts; eight that go on from it; then every slot, past the pool's size."""
    choose, longest = random.Random(0), [0] * (limits.max_model_len - 1)
    prompts = [(longest, 1)]
    prompts += [(longest[: len(longest) * 7 // 8] + [index + 1] * (len(longest) // 32), 2) for index in range(8)]
    pool_tokens = limits.pool_tokens
    mean = min(pool_tokens // limits.max_num_seqs, limits.max_model_len * 3 // 5)
    output = pool_tokens // limits.max_prefill_tokens + limits.page_size  # so that none ends before the pool is full
    for _ in range(limits.max_num_seqs + 8):
        prompts.append((choose.choices(range(vocab_size), k=choose.randint(1 + mean // 2, mean * 3 // 2)), output))
    return [
        Request(str(index), prompt, max_tokens, _varied_sampling(index))
        for index, (prompt, max_tokens) in enumerate(prompts)
    ]


def _varied_sampling(index: int) -> Sampling:
    return Sampling(temperature=index % 2, top_p=0.9, top_k=index % 3 * 7, seed=index, top_logprobs=MAX_TOP_LOGPROBS)


def flood(worker: "Worker") -> Flood:
    import torch
    import triton

    compilations: list[object] = []
    triton.knobs.runtime.jit_cache_hook = lambda **details: compilations.append(details)
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"  # any build is then an error
    limits, reserved, allocated = worker.runner.limits, torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    scheduler = Scheduler(limits)
    engine, requests = Engine(scheduler, worker.runner.launch), worst_requests(limits, worker.config.vocab_size)
    engine.generate(requests[:1])
    for request in requests[1:]:
        engine.add(request)
    fullest, owed_tokens = 0, sum(request.max_tokens for request in requests[1:])
    while (tokens := engine.step()) is not None:
        fullest, owed_tokens = max(fullest, scheduler.kv_cache.pool.in_use), owed_tokens - len(tokens)
    if owed_tokens or scheduler.live or scheduler.kv_cache.pool.in_use:
        raise RuntimeError(
            f"{owed_tokens} tokens never came, and {scheduler.kv_cache.pool.in_use} pages are still in use"
        )
    reserved_after = torch.cuda.memory_reserved()
    return Flood(
        items=worker.memory_plan.items,
        torch_bytes=reserved_after,
        returned_bytes=torch.cuda.max_memory_reserved() - reserved_after,
        grown_bytes=reserved_after - reserved,
        leaked_bytes=torch.cuda.memory_allocated() - allocated,
        fullest=fullest / limits.num_pages,
        preemptions=scheduler.preemptions,
        compilations=len(compilations),
    )


def _run(model: str, budget_gib: float | None, parent: Connection) -> None:
    import torch

    from glm_ray.replica.local import local_worker

    with tempfile.TemporaryDirectory() as scratch:
        settings = {"model": str(write_config(model, Path(scratch))), "mode": "colocated", "load_format": "dummy"}
        sizes: dict[str, float] = {"max_model_len": _MAX_MODEL_LEN, "tensor_parallel_size": 1}
        if budget_gib:
            sizes |= {"shards_per_gpu": 2, "gpu_memory_fraction": 2 * budget_gib * GIB / torch.cuda.mem_get_info()[1]}
        worker = local_worker(Settings.parse(settings | sizes | {"device": "cuda", "dtype": "bfloat16"}))
    print(f"{model}: {worker.runner.limits}", flush=True)
    result = flood(worker)
    print(f"{model}: {result}", flush=True)
    parent.send(result)
    parent.recv()


def _steady_used_bytes(expected_bytes: float = math.inf) -> int:
    """A dead process's memory comes back some time after it has ended."""
    gpu, readings = pynvml.nvmlDeviceGetHandleByIndex(0), list[int]()
    while len(readings) < 5 or len(set(readings[-5:])) > 1 or (readings[-1] > expected_bytes and len(readings) < 100):
        readings.append(pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
        time.sleep(0.1)
    return readings[-1]


def measure(budgets: dict[str, float | None]) -> bool:
    """The models run side by side, so their budgets must fit on the GPU together."""
    context, children = multiprocessing.get_context("spawn"), {}
    for model, budget_gib in budgets.items():
        ours, theirs = context.Pipe()
        children[model] = context.Process(target=_run, args=(model, budget_gib, theirs), daemon=True), ours
        children[model][0].start()
        theirs.close()
    floods: dict[str, Flood] = {}
    for model, (child, pipe) in children.items():
        try:
            floods[model] = pipe.recv()
        except EOFError:
            child.join()
            print(f"{model} failed; its error is above")

    pynvml.nvmlInit()
    passed, used_bytes = len(floods) == len(children), _steady_used_bytes()
    print(
        "\n| | planned, GiB | peak, GiB | off by | outside torch, MiB | grown, MiB | leaked, MiB | pool filled |",
        end="",
    )
    print(" preemptions | compilations |\n" + "|---" * 10 + "|")
    for model, result in floods.items():
        children[model][0].kill()
        children[model][0].join()
        before_bytes, used_bytes = used_bytes, _steady_used_bytes(used_bytes - result.torch_bytes)
        held_bytes = before_bytes - used_bytes
        planned_bytes, peak_bytes = sum(result.items.values()), held_bytes + result.returned_bytes
        error = planned_bytes / peak_bytes - 1
        cells = [model, f"{planned_bytes / GIB:.2f}", f"{peak_bytes / GIB:.2f}", f"{error:+.1%}"]
        sizes_bytes = held_bytes - result.torch_bytes, result.grown_bytes, result.leaked_bytes
        cells += [f"{size_bytes / MIB:.0f}" for size_bytes in sizes_bytes]
        cells += [f"{result.fullest:.1%}", str(result.preemptions), str(result.compilations)]
        print(f"| {' | '.join(cells)} |", flush=True)
        passed &= abs(error) <= _TOLERANCE and result.leaked_bytes < MIB and not result.compilations
        passed &= result.fullest > 0.99
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL[:GIB]", help=", ".join(SLICES))
    models = [argument.partition(":") for argument in parser.parse_args().models]
    sys.exit(not measure({model: float(gib) if gib else None for model, _, gib in models}))
