"""Times the host cache's loads and stores in the engine: python -m benchmarks.host_cache [MODEL]

Three sessions take turns in a pool that holds two, so each turn loads all of its history.
"""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from benchmarks import report
from benchmarks.dummy_llm import dummy_llm, engine_of
from benchmarks.slices import DEEP_SLICE, folder_of
from glm_ray.ipc.requests import Request
from glm_ray.replica.base_engine import PAUSE_S
from glm_ray.replica.engine import Engine

_TURN_TOKENS, _ROUNDS = 1024, 2
_request_ids = map(str, count())

Samples = defaultdict[str, list[float]]


def _new_tokens(num_tokens: int) -> list[int]:
    return random.choices(range(1000), k=num_tokens)


def _link_gb_per_s() -> list[float]:
    """Of one large copy from torch's own pinned memory."""
    host = torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    gpu, rates = host.cuda(), []
    for _ in range(5):
        started_s = time.perf_counter()
        gpu.copy_(host)
        rates.append(host.nbytes / (time.perf_counter() - started_s) / 1e9)
    return rates


def _finish(engine: Engine) -> None:
    while engine.step() is not None or engine.is_waiting:
        time.sleep(PAUSE_S)


def _first_token_s(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    """The seconds until the request's prefix is loaded, and until its token. It then lets the stores finish."""
    started_s, loaded_s = time.perf_counter(), 0.0
    sequence = engine.add(Request(next(_request_ids), prompt, 1))
    while not sequence.num_output:
        if engine.step() is None:
            time.sleep(PAUSE_S)
            loaded_s = time.perf_counter() - started_s
    first_token_s = time.perf_counter() - started_s
    _finish(engine)
    return loaded_s, first_token_s


def _time_prefill(engine: Engine, num_tokens: int, samples: Samples) -> None:
    _first_token_s(engine, _new_tokens(num_tokens))
    for stores in (True, False, False, True) * 2:
        with nullcontext() if stores else patch.object(engine.scheduler.kv_cache.host, "keep_pages"):
            seconds = _first_token_s(engine, _new_tokens(num_tokens))[1]
        samples[f"a cold prompt of {num_tokens:,} tokens, {'stored' if stores else 'not stored'}, ms"].append(
            1e3 * seconds
        )


def _time_turn(engine: Engine, history: list[int], samples: Samples) -> None:
    cache, limits = engine.scheduler.kv_cache, engine.scheduler.limits
    hits_before = cache.host_hit_pages
    loaded_s, first_token_s = _first_token_s(engine, history + _new_tokens(_TURN_TOKENS))
    loaded_pages = cache.host_hit_pages - hits_before
    assert loaded_pages == len(history) // limits.page_size, "some of the history was still on the GPU"
    samples["a turn's first token, from the host, ms"].append(1e3 * first_token_s)
    samples["its load, GB/s"].append(loaded_pages * limits.page_bytes / loaded_s / 1e9)
    samples["the same from the GPU, ms"].append(1e3 * _first_token_s(engine, history + _new_tokens(_TURN_TOKENS))[1])


def _time_stream(engine: Engine, history: list[int], samples: Samples) -> None:
    """A stream's steps before another request's load, and during it."""
    stream = engine.add(Request(next(_request_ids), _new_tokens(100), 500))

    def next_token_at_s() -> float:
        while not engine.step():
            pass
        return time.perf_counter()

    alone = [next_token_at_s() for _ in range(30)][10:]
    turn, during = engine.add(Request(next(_request_ids), [*history, 1], 1)), [next_token_at_s()]
    while turn.cache.is_loading:
        during.append(next_token_at_s())
    engine.scheduler.end(stream)
    _finish(engine)
    for name, times_s in (("alone", alone), ("during a load", during[:-1])):
        samples[f"another stream's step {name}, ms"] += [
            1e3 * (later - earlier) for earlier, later in pairwise(times_s)
        ]


def main(folder: Path, session_tokens: int, host_cache_gib: float) -> None:
    samples: Samples = defaultdict(list, {"the link, GB/s": _link_gb_per_s()})
    sizes = {"max_total_tokens": 2 * session_tokens, "max_num_seqs": 4, "host_cache_gib": host_cache_gib}
    with dummy_llm(folder, prefix_cache=True, **sizes) as llm:
        engine, started_s = engine_of(llm), time.perf_counter()
        while engine.scheduler.kv_cache.host.pool.capacity < engine.scheduler.limits.num_host_pages:
            engine.step()
            time.sleep(0.05)
        samples[f"pinning {host_cache_gib:g} GiB, s"].append(time.perf_counter() - started_s)
        _time_prefill(engine, session_tokens // 2, samples)
        sessions = [_new_tokens(session_tokens) for _ in range(3)]
        for history in sessions:
            samples["a cold session, ms"].append(1e3 * _first_token_s(engine, history)[1])
        for history in sessions * _ROUNDS:
            _time_turn(engine, history, samples)
        for history in sessions:
            _time_stream(engine, history, samples)
    report.heading(f"Sessions of {session_tokens:,} tokens", "as named")
    for name, values in samples.items():
        report.row(name, values)
    print(f"\nLoads reach {median(samples['its load, GB/s']) / median(samples['the link, GB/s']):.0%} of the link.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEEP_SLICE, help="a slice, or a folder")
    parser.add_argument("--session-tokens", type=int, default=65536)
    parser.add_argument("--host-cache-gib", type=float, default=36)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(folder_of(arguments.model, Path(scratch)), arguments.session_tokens, arguments.host_cache_gib)
