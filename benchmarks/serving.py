"""Times a model through HTTP on one GPU: python -m benchmarks.serving [MODEL] [--mode MODE] [--ingresses N]

It starts the application on a private Ray cluster, with random weights, and measures `glm-ray bench`'s cells. The two
replicas of a disaggregated one share the card. Serve's own variables, such as RAY_SERVE_ENABLE_HA_PROXY, are taken
from the environment. The exit status is non-zero if a cell does not reconcile.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.cluster import PORT, private_cluster
from benchmarks.slices import SLICES, folder_of
from glm_ray.bench.bench import Bench
from glm_ray.bench.kinds import Burst, Decode, Frontier, Mixed, Workload
from glm_ray.bench.server import Server

_WORKLOADS: list[Workload] = [Frontier(tokens, 16) for tokens in (1024, 4096, 16384, 65536)]
_WORKLOADS += [Decode(1024, 128, 64), Burst(2, 128, 1024), Mixed(16384, 512, 16)]
_KINDS = list(dict.fromkeys(workload.kind for workload in _WORKLOADS))


async def measure(kinds: list[str], rounds: int) -> bool:
    """Whether every cell reconciled."""
    statuses = set()
    async with Server(f"127.0.0.1:{PORT}") as server:
        bench = await Bench.open(server, None, 60)
        for workload in (each for each in _WORKLOADS if each.kind in kinds and bench.holds(each)):
            cell = await bench.measure(workload, rounds, lambda _: None)
            report.heading("; ".join([f"{cell.name}: {cell.status}", *cell.notes]), "as named")
            for name, samples in cell.figures.items():
                report.row(name, samples)
            statuses.add(cell.status)
    return statuses == {"reconciled"}


def main(model: str, mode: str, ingresses: int, kinds: list[str], rounds: int) -> bool:
    with tempfile.TemporaryDirectory() as scratch, private_cluster() as deploy:
        args: dict[str, Any] = {"model": str(folder_of(model, Path(scratch))), "load_format": "dummy", "mode": mode}
        args |= {"tensor_parallel_size": 1, "shards_per_gpu": 1 if mode == "colocated" else 2}
        args |= {"prefix_cache": False, "max_prefill_tokens": 16384, "max_num_seqs": 1024}
        deploy("glm_ray.app:build", args, [{"name": "Ingress", "num_replicas": ingresses}])
        return asyncio.run(measure(kinds, rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-4.6-rank", help=f"{', '.join(SLICES)}, or a folder")
    parser.add_argument("--mode", choices=["colocated", "disaggregated"], default="colocated")
    parser.add_argument("--ingresses", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    parser.add_argument("--rounds", type=int, default=3)
    sys.exit(not main(**vars(parser.parse_args())))
