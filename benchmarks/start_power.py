"""What a start draws, with a budget or without: python -m benchmarks.start_power [MODEL] [--watts 250]

It starts the model colocated on this machine's one GPU, and reads NVML's counter until the server is ready. The exit
status is non-zero if any 5 s mean is over the budget.
"""

import argparse
import asyncio
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.cluster import private_cluster
from benchmarks.power import Run, watch_counter
from benchmarks.slices import SLICES, write_config
from glm_ray.config.settings import POWER_WINDOW_S


async def watched(start: Callable[[], None]) -> Run:
    watching = asyncio.create_task(watch_counter(run := Run()))
    await asyncio.to_thread(start)
    watching.cancel()
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="glm-5.2-rank", choices=SLICES)
    parser.add_argument("--watts", type=float)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, private_cluster() as deploy:
        folder = str(write_config(arguments.model, Path(scratch)))
        args = {"model": folder, "load_format": "dummy", "tensor_parallel_size": 1, "mode": "colocated"}
        admission = {"name": "Admission", "user_config": {"power_budget_watts": arguments.watts}}
        run = asyncio.run(watched(lambda: deploy("glm_ray.app:build", args, [admission])))
    first_s, last_s = run.counter[0].at_s, run.counter[-1].at_s
    _, mean_watts = run.means(first_s, last_s, POWER_WINDOW_S)
    highest_watts = mean_watts.max()
    print(f"budget {arguments.watts}: ready after {last_s - first_s:.0f} s; highest 5 s mean {highest_watts:.0f} W")
    sys.exit(arguments.watts is not None and bool(highest_watts > arguments.watts))
