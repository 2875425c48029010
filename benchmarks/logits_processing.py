"""Times what logits processors cost all streams, on one GPU: python -m benchmarks.logits_processing [MODEL]

Of 64 streams, some have a grammar or penalties. Random weights keep a JSON reply within its first string, where nearly
all of the stand-in tokenizer's vocabulary is allowed.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.dummy_llm import dummy_llm, engine_of
from benchmarks.slices import SLICES, write_config
from glm_ray.config.model_files import read_config
from glm_ray.ipc.requests import LogitsProcessing, Request
from glm_ray.replica.engine import Engine

_STREAMS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 64, 1024, 256
_FIRST_TIMED, _LAST_TIMED = 32, 96


def _json(**keywords: str) -> LogitsProcessing:
    schema = {"type": "object", "properties": {"text": {"type": "string"} | keywords}, "required": ["text"]}
    return LogitsProcessing(grammar=f"start: %json {json.dumps(schema)}")


_CASES = {
    "none": (0, None),
    "1 with a JSON schema": (1, _json()),
    "32 with a JSON schema": (32, _json()),
    "1 with a costly pattern": (1, _json(pattern="^([0-9 ]*7[0-9 ]{12})+$")),
    "32 with all three penalties": (32, LogitsProcessing(0.5, 0.5, 1.1)),
}


def _token_times_ms(
    engine: Engine, prompts: list[list[int]], count: int, logits_processing: LogitsProcessing | None
) -> list[float]:
    """Of the last stream, which is plain, and of the first."""
    for index, prompt in enumerate(prompts):
        engine.add(
            Request(str(index), prompt, _OUTPUT_TOKENS, logits_processing=logits_processing if index < count else None)
        )
    times = defaultdict(list)
    while (tokens := engine.step()) is not None or engine.is_waiting:
        now_s = time.perf_counter()
        for token in tokens or ():
            times[int(token.request_id)].append(now_s)
    if engine.refused:
        raise RuntimeError(engine.refused[0].reason)
    spans_s = (times[index][_LAST_TIMED] - times[index][_FIRST_TIMED] for index in (_STREAMS - 1, 0))
    return [span_s / (_LAST_TIMED - _FIRST_TIMED) * 1e3 for span_s in spans_s]


def measure(folder: Path, repeats: int) -> None:
    engine = engine_of(dummy_llm(folder, max_prefill_tokens=16384))
    vocab_size = read_config(folder).vocab_size
    prompts = np.random.default_rng(0).integers(vocab_size, size=(_STREAMS, _PROMPT_TOKENS)).tolist()
    report.heading("time per output token, by streams with logits processors", "ms")
    for name, (count, logits_processing) in _CASES.items():
        runs = [_token_times_ms(engine, prompts, count, logits_processing) for _ in range(1 + repeats)]
        plain_ms, processed_ms = zip(*runs[1:], strict=True)
        report.row(f"{name}: a plain one", plain_ms)
        if count:
            report.row(f"{name}: one of those", processed_ms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-4.6-rank", choices=SLICES)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(arguments.model, Path(scratch), eos_token_id=0)  # a grammar needs a token to end with
        measure(folder, arguments.repeats)
