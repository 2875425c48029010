"""Counts the agents' sessions that one GPU carries, or plots such counts.

    python -m benchmarks.sessions run [MODEL] [--set KEY=VALUE ...] -- OPTIONS OF `glm-ray bench agents`
    python -m benchmarks.sessions plot PICTURE LABEL=RESULTS.json ...

`run` serves random weights on a private Ray cluster, and begins once the host cache is pinned.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from benchmarks.cluster import BENCH, PORT, private_cluster
from benchmarks.slices import DEEP_SLICE, folder_of


def _replica_status() -> dict[str, Any]:
    while True:
        with urlopen(f"http://127.0.0.1:{PORT}/status") as response:
            replicas = json.load(response)["replicas"]
        if replicas and replicas[0]["host_tokens_pinned"] == replicas[0]["host_tokens_total"]:
            return replicas[0]
        time.sleep(0.5)


def run(model: str, settings: dict[str, str], options: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch, private_cluster() as deploy:
        args: dict[str, Any] = {"model": str(folder_of(model, Path(scratch))), "load_format": "dummy"}
        deploy("glm_ray.app:build", args | {"mode": "colocated", "tensor_parallel_size": 1} | settings, [])
        print("Before:", _replica_status(), flush=True)
        status = subprocess.run([*BENCH, "agents", f"127.0.0.1:{PORT}", *options]).returncode
        print("After:", _replica_status(), flush=True)
        return status


def plot(picture: Path, results: dict[str, str]) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for label, path in results.items():
        cells = [cell for cell in json.loads(Path(path).read_text())["cells"] if "ttft_p90_ms" in cell["figures"]]
        points = sorted((cell["parameters"]["concurrency"], cell["figures"]["ttft_p90_ms"][0] / 1e3) for cell in cells)
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.axhline(cells[0]["parameters"]["ttft_limit_ms"] / 1e3, color="grey", linestyle=":")
    axes.set(xlabel="sessions", ylabel="P90 time to first token, s", xlim=(0, None), ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    running, plotting = commands.add_parser("run"), commands.add_parser("plot")
    running.add_argument("model", nargs="?", default=DEEP_SLICE, help="a slice, or a folder")
    running.add_argument("--set", nargs="+", default=[], dest="pairs", metavar="KEY=VALUE")
    plotting.add_argument("picture", type=Path)
    plotting.add_argument("pairs", nargs="+", metavar="LABEL=RESULTS.json")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:end])
    pairs = dict(pair.split("=", 1) for pair in arguments.pairs)
    if arguments.command == "run":
        sys.exit(run(arguments.model, pairs, sys.argv[end + 1 :]))
    plot(arguments.picture, pairs)
