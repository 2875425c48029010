"""What a pipeline gains over running its stages in turn, on CPU: python -m benchmarks.stages

The steps are stand-ins. "In turn" is one rank that takes as long as all stages together, so it pays for no link.
"""

import os
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks.stage_stand_in import TOKEN_S_VARIABLE, StageStandIn
from benchmarks.tiny_model import write_config
from glm_ray.config.settings import Settings
from glm_ray.ipc.requests import Request
from glm_ray.offline.child_engine import ChildEngine

_MAX_TOKENS, _CHUNK_TOKENS = 2**18, 8192


class Workload(NamedTuple):
    name: str
    token_s: float
    num_requests: int
    prompt_tokens: int
    output_tokens: int


WORKLOADS = [
    Workload("one prompt of 128K tokens", 35e-6, 1, 2**17, 1),
    Workload("64 streams", 400e-6, 64, 1, 200),
]


def tokens_per_s(workload: Workload, num_stages: int) -> float:
    os.environ[TOKEN_S_VARIABLE] = str(workload.token_s)
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), 2 * _MAX_TOKENS, _MAX_TOKENS, num_hidden_layers=num_stages)
        args = {"model": folder, "load_format": "dummy", "mode": "colocated", "device": "cpu", "dtype": "float32"}
        sizes = {"tensor_parallel_size": 1, "pipeline_parallel_size": num_stages, "max_num_seqs": 64}
        sizes |= {"max_prefill_tokens": _CHUNK_TOKENS, "max_total_tokens": _MAX_TOKENS, "host_cache_gib": 0}
        with closing(ChildEngine(Settings.parse(args | sizes), lambda _: None, StageStandIn)) as engine:
            started_s, num_awaited = time.perf_counter(), workload.num_requests * workload.output_tokens
            for number in range(workload.num_requests):
                engine.add(Request(str(number), [number] * workload.prompt_tokens, workload.output_tokens))
            while num_awaited:
                num_awaited -= len(engine.step())
                assert not engine.refused, engine.refused
            elapsed_s = time.perf_counter() - started_s
    return workload.num_requests * (workload.prompt_tokens + workload.output_tokens - 1) / elapsed_s


def main() -> None:
    print("| | Tokens a second, in turn | Two stages | Ratio |\n|---|---|---|---|")
    for workload in WORKLOADS:
        in_turn, staged = tokens_per_s(workload, 1), tokens_per_s(workload, 2)
        print(f"| {workload.name} | {in_turn:,.0f} | {staged:,.0f} | {staged / in_turn:.2f} |", flush=True)


if __name__ == "__main__":
    main()
