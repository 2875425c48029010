"""What drafts cost on one GPU, and the acceptance at which they break even: python -m benchmarks.speculation [MODEL]

Each graph of a speculative step is timed on the GPU. Weights are random, so it says nothing of real acceptance.
"""

import argparse
import tempfile
from bisect import bisect_left
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import report
from benchmarks.dummy_llm import dummy_llm, engine_of
from benchmarks.slices import SLICES, folder_of
from glm_ray import LLM
from glm_ray.config.model_files import read_config
from glm_ray.ipc.requests import Request
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.drafting import Drafter
from glm_ray.spec_decode.draft_length import DraftChoice

_OUTPUT_TOKENS = 64
_CELLS = {"1 stream": [1024], "4 streams": [1024] * 4, "64 streams": [1024] * 64}
_CELLS |= {"1 stream at 64K": [65536], "64 streams, one at 64K": [65536] + [1024] * 63}
_STAGES = ("proposing", "laying out", "verifying", "keeping, and the draft layer")


def break_even(cost: float, drafts: int) -> float | None:
    """The chance of each draft, given those before it, at which a step of `cost` plain ones makes as many tokens."""

    def tokens_per_step(percent: int) -> float:
        return sum((percent / 100) ** depth for depth in range(1 + drafts))

    percent = bisect_left(range(101), cost, key=tokens_per_step)
    return percent / 100 if percent <= 100 else None


_replay = torch.cuda.CUDAGraph.replay
_events: list[list[torch.cuda.Event]] = []


def _timed_replay(graph: torch.cuda.CUDAGraph) -> None:
    _events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
    _events[-1][0].record()
    _replay(graph)
    _events[-1][1].record()


def graph_ms(engine: Engine, vocab_size: int, lengths: list[int], graphs_per_step: int) -> np.ndarray:
    """[steps, graphs], from the steps in which all streams decode."""
    prompts = [
        np.random.default_rng(index).integers(vocab_size, size=size).tolist() for index, size in enumerate(lengths)
    ]
    sequences = [engine.add(Request(str(index), prompt, 16 * _OUTPUT_TOKENS)) for index, prompt in enumerate(prompts)]
    while min(sequence.num_output for sequence in sequences) < 2:
        engine.step()
    _events.clear()
    for _ in range(_OUTPUT_TOKENS):
        engine.step()
    for sequence in sequences:
        engine.abort(sequence.request.id)
    engine.generate([])
    return np.array([start.elapsed_time(stop) for start, stop in _events]).reshape(_OUTPUT_TOKENS, graphs_per_step)


@patch.object(torch.cuda.CUDAGraph, "replay", _timed_replay)
def measure(folder: Path, drafts: int) -> None:
    sizes = {"max_num_seqs": 64, "max_total_tokens": 2**18}
    vocab_size = read_config(folder).vocab_size

    def time_cells(llm: LLM, graphs_per_step: int) -> list[np.ndarray]:
        return [graph_ms(engine_of(llm), vocab_size, lengths, graphs_per_step) for lengths in _CELLS.values()]

    with dummy_llm(folder, speculative_tokens=0, **sizes) as llm:
        plain = time_cells(llm, graphs_per_step=1)
    with dummy_llm(folder, speculative_tokens=drafts, adaptive_speculation=False, **sizes) as llm:
        drafted = time_cells(llm, graphs_per_step=len(_STAGES))
        with patch.object(Drafter, "choose", lambda _, streams, chunks: [DraftChoice(0, False)] * len(streams)):
            undrafted = time_cells(llm, graphs_per_step=2)
    for cell, plain_ms, stages_ms, idle_ms in zip(_CELLS, plain, drafted, undrafted, strict=True):
        report.heading(f"{cell}, {drafts} drafts", "ms")
        report.row("a plain step", plain_ms[:, 0].tolist())
        report.row("a step that drafts nothing", idle_ms.sum(1).tolist())
        for name, times in zip(_STAGES, stages_ms.T, strict=True):
            report.row(name, times.tolist())
        costs = np.median(stages_ms, 0) / np.median(plain_ms)
        rate = break_even(float(costs.sum()), drafts)
        print(f"Verifying costs {costs[2]:.2f} plain steps, and the rest {costs.sum() - costs[2]:.2f}.", end=" ")
        print("No acceptance makes up for that." if rate is None else f"It breaks even at an acceptance of {rate:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-5.2-rank", help=f"{', '.join(SLICES)}, or a folder")
    parser.add_argument("--drafts", type=int, default=3, choices=range(1, 8))
    model = (arguments := parser.parse_args()).model
    with tempfile.TemporaryDirectory() as scratch:
        measure(folder_of(model, Path(scratch)), arguments.drafts)
