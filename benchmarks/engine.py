"""Looks into the engine of an `LLM` on one GPU: python -m benchmarks.engine [MODEL]

Random weights and token ids, greedy, no prefix cache, chunks of 16,384 tokens. Of the tables, `library` times whole
calls of `LLM.generate`, `growth` takes a prompt from 16K to 160K or the model's limit, and `kernels` says where the
GPU's time goes. `python -m benchmarks` has the engine's own times.
"""

import argparse
import re
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import report
from benchmarks.dummy_llm import dummy_llm, engine_of
from benchmarks.slices import BY_NAME, folder_of
from glm_ray import LLM, SamplingParams
from glm_ray.config.model_files import read_config
from glm_ray.ipc.requests import Request

_PROMPTS = (1024, 4096, 16384, 65536)


class Timer:
    def __init__(self, llm: LLM, vocab_size: int, repeats: int) -> None:
        self._llm, self._vocab_size, self._repeats = llm, vocab_size, repeats
        self.longest_prompt = llm.max_model_len - 1
        self._random = np.random.default_rng(0)

    def seconds(self, streams: int, prompt_tokens: int, output_tokens: int) -> np.ndarray:
        """The engine's wall time for whole runs, each on new prompts, after one run that is not counted."""
        return np.array([self._run(streams, prompt_tokens, output_tokens) for _ in range(1 + self._repeats)][1:])

    def library_seconds(self, streams: int, prompt_tokens: int, output_tokens: int) -> np.ndarray:
        """The same through `LLM.generate`, which also checks the prompts and makes text."""
        params, times_s = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True), []
        for _ in range(1 + self._repeats):
            prompts, started_s = self._new_prompts(streams, prompt_tokens), time.perf_counter()
            self._llm.generate(prompts, params, use_tqdm=False)
            times_s.append(time.perf_counter() - started_s)
        return np.array(times_s[1:])

    def kernel_ms(self, streams: int, prompt_tokens: int, output_tokens: int) -> defaultdict[str, float]:
        """The GPU's time in one run, by kernel. One that starts early is not charged while it waits."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            self._run(streams, prompt_tokens, output_tokens)
        events = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
        spent, last_end_us = defaultdict[str, float](float), 0.0
        for event in sorted(events, key=lambda event: event.time_range.end):
            name = "cuBLAS" if re.search("nvjet|cublas|xmma", event.name) else event.name
            spent[name] += (event.time_range.end - max(event.time_range.start, last_end_us)) / 1e3
            last_end_us = event.time_range.end
        return spent

    def _new_prompts(self, streams: int, prompt_tokens: int) -> list[list[int]]:
        return self._random.integers(self._vocab_size, size=(streams, prompt_tokens)).tolist()

    def _run(self, streams: int, prompt_tokens: int, output_tokens: int) -> float:
        prompts = self._new_prompts(streams, prompt_tokens)
        requests = [Request(str(index), prompt, output_tokens) for index, prompt in enumerate(prompts)]
        started = time.perf_counter()
        outputs = engine_of(self._llm).generate(requests)
        if any(len(tokens) != output_tokens for tokens in outputs.values()):
            raise RuntimeError("a request ended early")
        return time.perf_counter() - started


def start(folder: Path, repeats: int, shards_per_gpu: int) -> Timer:
    stages = [("planning", time.perf_counter())]
    llm = dummy_llm(
        folder,
        max_prefill_tokens=16384,
        shards_per_gpu=shards_per_gpu,
        on_progress=lambda stage: stages.append((stage, time.perf_counter())),
    )
    seconds = defaultdict[str, float](float)
    for (stage, began_s), (_, ended_s) in pairwise([*stages, ("ready", time.perf_counter())]):
        seconds[re.sub(r"\d+", "N", stage)] += ended_s - began_s
    report.shares(f"the start on {torch.cuda.get_device_name()}", seconds, "s")
    return Timer(llm, read_config(folder).vocab_size, repeats)


def library(timer: Timer) -> None:
    report.heading("LLM.generate, one token", "ms")
    for tokens in _PROMPTS:
        report.row(f"{tokens // 1024}K", (timer.library_seconds(1, tokens, 1) * 1e3).tolist())
    report.heading("LLM.generate, burst", "output tokens/s")
    report.row("1,024 requests, 2 in, 128 out", (1024 * 128 / timer.library_seconds(1024, 2, 128)).tolist())


def growth(timer: Timer) -> None:
    report.heading("time to first token, with the most scratch in use", "ms")
    for tokens in (16384, 65536, min(163840, timer.longest_prompt)):
        torch.cuda.reset_peak_memory_stats()
        idle_bytes, seconds = torch.cuda.memory_allocated(), timer.seconds(1, tokens, 1)
        scratch_mib = (torch.cuda.max_memory_allocated() - idle_bytes) / 2**20
        report.row(f"{tokens / 1024:.0f}K, {scratch_mib:,.0f} MiB", (seconds * 1e3).tolist())


def kernels(timer: Timer) -> None:
    for tokens in _PROMPTS:
        report.shares(f"a {tokens // 1024}K prompt", timer.kernel_ms(1, tokens, 1))
    for streams in (1, 64):
        longer, shorter = timer.kernel_ms(streams, 1024, 24), timer.kernel_ms(streams, 1024, 8)
        report.shares(f"a step of {streams} streams", {name: (ms - shorter[name]) / 16 for name, ms in longer.items()})


TABLES = {table.__name__: table for table in (library, growth, kernels)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-4.6-rank", help=f"{', '.join(BY_NAME)}, or a folder")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=["library"])
    parser.add_argument("--shards-per-gpu", type=int, default=1, help="how many engines share the GPU")
    model = (arguments := parser.parse_args()).model
    with tempfile.TemporaryDirectory() as scratch:
        timer = start(folder_of(model, Path(scratch)), arguments.repeats, arguments.shards_per_gpu)
    for name in arguments.tables:
        TABLES[name](timer)
