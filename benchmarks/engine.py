"""Times the engine through its Python API on one GPU: python -m benchmarks.engine [MODEL]

Random weights and token ids, greedy, no prefix cache, 16,384-row chunks.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import report
from benchmarks.slices import SLICES, write_config
from glm_ray.engine.engine import Engine
from glm_ray.engine.worker import local_engine
from glm_ray.messages import Request
from glm_ray.models.config_files import read_config
from glm_ray.settings import Settings


class Timer:
    def __init__(self, engine: Engine, vocab_size: int, repeats: int) -> None:
        self._engine, self._vocab_size, self._repeats = engine, vocab_size, repeats
        self._random = np.random.default_rng(0)

    def seconds(self, streams: int, prompt_tokens: int, output_tokens: int) -> np.ndarray:
        """Wall times of whole runs, each on new prompts, after one run that is not counted."""
        times = []
        for _ in range(1 + self._repeats):
            prompts = self._random.integers(self._vocab_size, size=(streams, prompt_tokens)).tolist()
            requests = [Request(str(index), prompt, output_tokens) for index, prompt in enumerate(prompts)]
            started = time.perf_counter()
            outputs = self._engine.generate(requests)
            times.append(time.perf_counter() - started)
            if any(len(tokens) != output_tokens for tokens in outputs.values()):
                raise RuntimeError("a request ended early")
        return np.array(times[1:])


def measure(folder: Path, repeats: int) -> None:
    started = time.perf_counter()
    fixed = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "prefix_cache": False}
    engine = local_engine(Settings.parse({"model": str(folder), "max_prefill_tokens": 16384} | fixed))
    print(f"{torch.cuda.get_device_name()}: ready after {time.perf_counter() - started:.0f} s")
    timer = Timer(engine, read_config(folder).vocab_size, repeats)

    report.heading("time to first token", "ms")
    for tokens in (1024, 4096, 16384, 65536):
        report.row(f"{tokens // 1024}K", (timer.seconds(1, tokens, 1) * 1e3).tolist())
    report.heading("time per output token", "ms")
    for streams in (1, 4, 64):
        extra_s = timer.seconds(streams, 1024, 144) - timer.seconds(streams, 1024, 16)
        report.row(f"{streams} streams", (extra_s / 128 * 1e3).tolist())
    report.heading("burst", "output tokens/s")
    report.row("1,024 requests, 2 in, 128 out", (1024 * 128 / timer.seconds(1024, 2, 128)).tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-4.6-rank", help=f"{', '.join(SLICES)}, or a folder")
    parser.add_argument("--repeats", type=int, default=7)
    model, repeats = (arguments := parser.parse_args()).model, arguments.repeats
    with tempfile.TemporaryDirectory() as scratch:
        measure(write_config(model, Path(scratch)) if model in SLICES else Path(model), repeats)
