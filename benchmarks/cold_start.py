"""Times first starts on one GPU, with engines compiling at once: python -m benchmarks.cold_start [MODEL...]

Each is a new process with empty caches, timed from its launch until it has ended. Modules of FlashInfer's that were
installed ready-made are still used.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.slices import SLICES

_CACHES = ("TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH")


def start(model: str, engines: int) -> str:
    command = [sys.executable, "-m", "benchmarks.engine", model, "--shards-per-gpu", str(engines), "--tables"]
    with tempfile.TemporaryDirectory() as scratch:
        environment, started_s = os.environ | {name: f"{scratch}/{name}" for name in _CACHES}, time.perf_counter()
        stages = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        return f"\n{model}: {time.perf_counter() - started_s:.1f} s\n{stages}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[name for name in SLICES if name.endswith("-rank")])
    models = parser.parse_args().models
    with ThreadPoolExecutor(len(models)) as pool:
        for table in pool.map(start, models, [len(models)] * len(models)):
            print(table, end="", flush=True)
