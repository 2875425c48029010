"""What HTTP costs, with no GPU: python -m benchmarks.ingress [--ingresses N]

It starts the real application on a private Ray cluster, with a stand-in for the GPU that only takes the time of
a step. Serve's own variables, such as RAY_SERVE_ENABLE_HA_PROXY, are taken from the environment.
"""

import argparse
import asyncio
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report
from benchmarks.cluster import PORT, private_cluster
from benchmarks.tiny_model import write_config
from glm_ray.tools.bench.kinds import Burst, Workload
from glm_ray.tools.bench.prompts import Prompts
from glm_ray.tools.bench.server import Server, Streamed

_PROCESSES = {"Ingress": "Ingress", "Proxy": "proxy", "haproxy": "proxy", "Admission": "Admission", "Shard": "rank 0"}


def _processor_seconds() -> dict[str, float]:
    seconds = defaultdict(float, client=time.process_time())
    for process in psutil.Process().children(recursive=True):
        title = " ".join(process.cmdline()[:1]) if process.status() != psutil.STATUS_ZOMBIE else ""
        if name := next((name for part, name in _PROCESSES.items() if part in title), None):
            seconds[name] += sum(process.cpu_times()[:2])
    return seconds


async def measure(rounds: int) -> None:
    async with Server(f"127.0.0.1:{PORT}") as server:
        await server.wait_until_ready(60)
        prompts = await Prompts.ask(server, "stand-in")

        async def run(workload: Workload) -> list[Streamed]:
            replies = await workload.round(lambda *request: server.stream("stand-in", *request), prompts)
            if error := next((reply.error for reply in replies if reply.error), None):
                raise RuntimeError(error)
            return replies

        report.heading("an idle server, whose step takes 1.3 ms", "ms")
        report.row("TTFT", [1e3 * (await run(Burst(2, 1)))[0].ttft_s for _ in range(100)][20:])
        for workload in (Burst(2, 1, 1024), Burst(2, 1024, 4), Burst(2, 128, 1024)):
            figures = defaultdict(list)
            for _ in range(1 + rounds):
                before, replies, after = _processor_seconds(), await run(workload), _processor_seconds()
                tokens = workload.concurrency * workload.output_tokens
                figures["tokens/s"].append(workload.figures(replies)["total_tokens_per_s"])
                figures["tokens in an event"].append(tokens / sum(len(reply.arrivals_s) for reply in replies))
                for name in sorted(after):
                    figures[f"{name}, µs of a core per token"].append(1e6 * (after[name] - before[name]) / tokens)
            report.heading(workload.name, "as named")
            for name, samples in figures.items():
                report.row(name, samples[1:])


def main(ingresses: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder, private_cluster() as deploy:
        write_config(Path(folder), vocab_size=37888, max_position_embeddings=2048)
        args: dict[str, Any] = {"model": folder, "served_model_name": "stand-in", "load_format": "dummy"}
        args |= {"device": "cpu", "tensor_parallel_size": 1, "mode": "colocated", "prefix_cache": False}
        args |= {"max_num_seqs": 1024, "max_total_tokens": 2**18, "max_prefill_tokens": 16384}
        deploy("benchmarks.stand_in:build", args, [{"name": "Ingress", "num_replicas": ingresses}])
        asyncio.run(measure(rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ingresses", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
