"""Runs one rank's checks of the fast paths, each in a child process, and outlives whatever happens to those."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import msgspec

from glm_ray.ipc.child_process import child_environment, module_command
from glm_ray.ipc.fast_path_check import Check

STOPPED = "it was stopped, since another rank's had failed"
_POLL_PERIOD_S = 0.05
_EXIT_TIMEOUT_S = 10.0  # a process that is stuck in the driver may never end


def run_checks(checks: list[Check], program: str) -> dict[str, str]:
    """Why each fast path that failed did so. They run at the same time. `program` is the children's module."""
    with ThreadPoolExecutor(len(checks)) as threads:
        causes = threads.map(partial(_run_check, program), checks)
        return {check.fast_path: cause for check, cause in zip(checks, causes, strict=True) if cause}


def _run_check(program: str, check: Check) -> str | None:
    command = module_command(program, msgspec.json.encode(check).decode())
    try:
        # The child ends when its input does, which is when this process has.
        child = subprocess.Popen(command, env=child_environment(), stdin=subprocess.PIPE)
    except OSError as error:
        check.failed_file.touch()
        return f"its process could not start: {error.strerror}"
    try:
        if cause := _watch(child, check):
            check.failed_file.touch()
        return cause
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_EXIT_TIMEOUT_S)


def _watch(child: "subprocess.Popen[bytes]", check: Check) -> str | None:
    deadline_s = time.monotonic() + check.timeout_s
    while (status := child.poll()) is None and not check.failed_file.exists():
        if time.monotonic() > deadline_s:
            return f"it had not ended after {check.timeout_s:g} s"
        time.sleep(_POLL_PERIOD_S)
    if status is None:  # a child whose end has caused the other's failure may not be gone yet
        with suppress(subprocess.TimeoutExpired):
            status = child.wait(10 * _POLL_PERIOD_S)
    if check.passed_file.exists():
        return None
    if check.cause_file.exists():
        return check.cause_file.read_text() or STOPPED
    if status is None:
        return STOPPED
    return f"its process ended with {signal.strsignal(-status) if status < 0 else f'status {status}'}"
