"""Times one engine on one model, in a process of its own. Each cell is saved and printed as it finishes."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.race.cells import MIN_MODEL_LEN, Cell, Contender, Stopwatch, parse_cell
from benchmarks.race.results import OURS, Result

_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Unless the caller's environment has others. DeepGEMM's own warm-up compiles for every size of step, for many minutes.
_DEFAULTS = {"VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_WORKER_MULTIPROC_METHOD": "spawn", "PYTHONUNBUFFERED": "1"}


class Run(NamedTuple):
    """Its paths are absolute."""

    engine: str
    model: str
    folder: str
    kv_cache_dtype: str
    cells: list[str]
    settings: dict[str, Any]
    results_path: str
    lock_path: str

    def in_child(self, python: str) -> bool:
        """False if it fails. Nothing that it has started outlives the call, so the GPU is free for the next.

        The lock is opened here, so that it lasts until the child has let go of the GPU, which disturbs a timing too.
        """
        environment, root = _DEFAULTS | dict(os.environ) | _PRIVATE, Path(__file__).parents[2]
        options: dict[str, Any] = {"stdout": sys.stderr, "cwd": root, "env": environment, "start_new_session": True}
        with open(self.lock_path, "a") as lock:
            command = [python, "-m", "benchmarks.race.run", json.dumps(self._asdict()), str(lock.fileno())]
            with subprocess.Popen(command, pass_fds=[lock.fileno()], **options) as child:
                try:
                    return child.wait() == 0
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)


def _start(run: Run, cells: list[Cell]) -> Contender:
    folder, max_model_len = Path(run.folder), max(MIN_MODEL_LEN, *(cell.request_tokens for cell in cells))
    if run.engine == OURS:
        from benchmarks.race.ours import Ours

        return Ours(folder, run.kv_cache_dtype, max_model_len, run.settings)
    from benchmarks.race.theirs import Theirs

    return Theirs(folder, run.kv_cache_dtype, max_model_len, cells, run.settings)


def _time(run: Run, lock: int) -> None:
    """Races that name one lock may start side by side, since that is mostly compiling. Each is timed alone."""
    cells, config = list(map(parse_cell, run.cells)), json.loads(Path(run.folder, "config.json").read_text())
    fcntl.flock(lock, fcntl.LOCK_SH)
    started_s = time.monotonic()
    contender = _start(run, cells)
    stopwatch = Stopwatch(contender, config.get("text_config", config)["vocab_size"])
    for cell in filter(stopwatch.fits, cells):
        stopwatch.warm(cell)
    took_s = time.monotonic() - started_s
    print(f"{run.engine} {run.model}: warm after {took_s:.0f} s, with room for {contender.cache_tokens:,} tokens")
    fcntl.flock(lock, fcntl.LOCK_UN)
    fcntl.flock(lock, fcntl.LOCK_EX)
    for cell in cells:
        result = Result(run.engine, contender.version, contender.device, run.model, cell.name, [], run.settings)
        if stopwatch.fits(cell):
            result = result._replace(
                seconds=stopwatch.measure(cell),
                fewest_cached_tokens=min(reply.cached_tokens for reply in stopwatch.last_replies),
                due_cached_tokens=cell.cached_tokens,
                distinct_last_tokens=len({reply.token_ids[-1] for reply in stopwatch.last_replies}),
            )
        result.save(Path(run.results_path))
        print(result.line())


if __name__ == "__main__":
    status = 1
    try:
        _time(Run(**json.loads(sys.argv[1])), int(sys.argv[2]))
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)  # an engine's own shutdown can take long or hang, and the parent ends what is left
