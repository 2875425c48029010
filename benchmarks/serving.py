"""Times a model through HTTP on one GPU: python -m benchmarks.serving [MODEL] [--mode MODE] [--ingresses N]

It starts the application on a private Ray cluster, with random weights, and runs `glm-ray bench` on it. The two
replicas of a disaggregated one share the GPU. Serve's own variables, such as RAY_SERVE_ENABLE_HA_PROXY, are taken
from the environment. The exit status is non-zero if a cell does not reconcile.
"""

import argparse
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.cluster import BENCH, PORT, private_cluster
from benchmarks.slices import SLICES, folder_of

_OPTIONS = {
    "burst": [],  # first, since it reaches every ingress, whose first request is some milliseconds slower
    "frontier": ["--sizes", "1K,4K,16K,64K", "--output-tokens", "16"],
    "decode": ["--concurrency", "64", "--prompt-tokens", "1024", "--output-tokens", "128"],
    "mixed": ["--output-tokens", "128"],
}


def main(model: str, mode: str, ingresses: int, kinds: list[str], rounds: int, output: Path) -> bool:
    """Whether every cell reconciled."""
    with tempfile.TemporaryDirectory() as scratch, private_cluster() as deploy:
        args: dict[str, Any] = {"model": str(folder_of(model, Path(scratch))), "load_format": "dummy", "mode": mode}
        args |= {"tensor_parallel_size": 1, "shards_per_gpu": 1 if mode == "colocated" else 2}
        args |= {"max_prefill_tokens": 16384, "max_num_seqs": 1024}
        deploy("glm_ray.app:build", args, [{"name": "Ingress", "num_replicas": ingresses}])
        statuses = []
        for kind in kinds:
            path = output / f"bench-{kind}-{Path(model).name}-{mode}-{ingresses}-{datetime.now(UTC):%Y%m%d-%H%M%S}.json"
            options = [*_OPTIONS[kind], "--rounds", str(rounds), "--output", str(path)]
            statuses.append(subprocess.run([*BENCH, kind, f"127.0.0.1:{PORT}", *options]).returncode)
        return not any(statuses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-4.6-rank", help=f"{', '.join(SLICES)}, or a folder")
    parser.add_argument("--mode", choices=["colocated", "disaggregated"], default="colocated")
    parser.add_argument("--ingresses", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", choices=list(_OPTIONS), default=list(_OPTIONS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the results")
    sys.exit(not main(**vars(parser.parse_args())))
