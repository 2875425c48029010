"""Times what logits processors cost all streams, on one GPU: python -m benchmarks.logits_processing [MODEL]

Of 64 streams, some have a grammar or penalties. Random weights keep a JSON reply within its first string, where nearly
all of the stand-in tokenizer's vocabulary is allowed. The streams sample, because greedy ones would all write the same
whitespace instead, and so share their experts.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks import report
from benchmarks.dummy_llm import dummy_llm, engine_of
from benchmarks.slices import SLICES, write_config
from glm_ray.config.model_files import read_config
from glm_ray.ipc.requests import LogitsProcessing, Request, Sampling
from glm_ray.replica.base_engine import PAUSE_S
from glm_ray.replica.engine import Engine

_STREAMS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 64, 1024, 256
_FIRST_TIMED, _LAST_TIMED = 32, 96


def _json(key: str = "text", **keywords: str) -> LogitsProcessing:
    schema = {"type": "object", "properties": {key: {"type": "string"} | keywords}, "required": [key]}
    return LogitsProcessing(grammar=f"start: %json {json.dumps(schema)}")


_COSTLY = _json(pattern="^([0-9 ]*7[0-9 ]{12})+$")
_CASES: dict[str, list[LogitsProcessing]] = {
    "none": [],
    "1 with a JSON schema": [_json()],
    "32 with one JSON schema": [_json()] * 32,
    "32 with a JSON schema each": [_json(f"text{index}") for index in range(32)],
    "1 with a costly pattern": [_COSTLY],
    "32 with a costly pattern": [_COSTLY] * 32,
    "32 with all three penalties": [LogitsProcessing(0.5, 0.5, 1.1)] * 32,
}


class _Times(NamedTuple):
    """For each output token."""

    plain_ms: float  # of the last stream, which has no logits processors
    processed_ms: float  # of the first
    host_ms: float  # the part of `plain_ms` in which the host doesn't wait for the GPU


def _time_tokens(engine: Engine, prompts: list[list[int]], processings: list[LogitsProcessing]) -> _Times:
    for index, prompt in enumerate(prompts):
        processing = processings[index] if index < len(processings) else None
        engine.add(Request(str(index), prompt, _OUTPUT_TOKENS, Sampling(1.0, seed=index), logits_processing=processing))
    waited_s, synchronize = 0.0, torch.cuda.Event.synchronize

    def timed_synchronize(event: torch.cuda.Event) -> None:
        nonlocal waited_s
        started_s = time.perf_counter()
        synchronize(event)
        waited_s += time.perf_counter() - started_s

    times_s, host_times_s = defaultdict(list), defaultdict(list)
    with mock.patch.object(torch.cuda.Event, "synchronize", timed_synchronize):
        while (tokens := engine.step()) is not None or engine.is_waiting:
            if tokens is None:
                time.sleep(PAUSE_S)
            now_s = time.perf_counter()
            for token in tokens or ():
                times_s[token.request_id].append(now_s)
                host_times_s[token.request_id].append(now_s - waited_s)
    if engine.refused:
        raise RuntimeError(engine.refused[0].reason)
    plain = str(len(prompts) - 1)
    return _Times(*map(_ms_per_token, (times_s[plain], times_s["0"], host_times_s[plain])))


def _ms_per_token(times_s: list[float]) -> float:
    return (times_s[_LAST_TIMED] - times_s[_FIRST_TIMED]) / (_LAST_TIMED - _FIRST_TIMED) * 1e3


def measure(folder: Path, repeats: int) -> None:
    engine = engine_of(dummy_llm(folder, max_prefill_tokens=16384))
    vocab_size = read_config(folder).vocab_size
    prompts = np.random.default_rng(0).integers(vocab_size, size=(_STREAMS, _PROMPT_TOKENS)).tolist()
    runs = {}
    report.heading("time per output token, by streams with logits processors", "ms")
    for name, processings in _CASES.items():
        _time_tokens(engine, prompts, processings)  # to warm up
        runs[name] = [_time_tokens(engine, prompts, processings) for _ in range(repeats)]
        report.row(f"{name}: a plain one", [run.plain_ms for run in runs[name]])
        if processings:
            report.row(f"{name}: one of those", [run.processed_ms for run in runs[name]])
    report.heading("the host's time per step", "ms")
    for name in runs:
        report.row(name, [run.host_ms for run in runs[name]])
    alone_ms = median(run.plain_ms for run in runs.pop("none"))
    report.heading("how much slower a plain stream is", "%")
    for name in runs:
        report.row(name, [100 * (run.plain_ms / alone_ms - 1) for run in runs[name]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-4.6-rank", choices=SLICES)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(arguments.model, Path(scratch), eos_token_id=0)  # a grammar needs a token to end with
        measure(folder, arguments.repeats)
