"""Starts CPU ranks as forks of one process that has already imported torch, which takes a new one four seconds."""

import multiprocessing
import os
import threading

from glm_ray.replica.process_executor import ONE_HOST, serve_calls

_PRELOADED = [
    "glm_ray.kernels.reference",
    "glm_ray.kv_transfer.nixl_transport",
    "glm_ray.worker.worker",
    "tests.support.deployment",
    "torch._dynamo",  # which the first tensor without memory imports
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_PRELOADED)


class _Fork:
    """Has what ProcessExecutor uses of `subprocess.Popen`."""

    def __init__(self, process):
        self._process, self._waiting, self._exit_code = process, threading.Lock(), None

    def kill(self):
        if process := self._process:
            process.kill()

    def wait(self):
        with self._waiting:  # the exit status can be read only once
            if self._process:
                self._process.join()
                self._exit_code, self._process = self._process.exitcode, None  # which closes its pipes
        return self._exit_code


def fork_rank(connection):
    """For ProcessExecutor's `start_process`."""
    process = _context.Process(target=_serve, args=(connection, ONE_HOST | os.environ), daemon=True)
    process.start()
    return _Fork(process)


def _serve(connection, environment):
    os.environ.update(environment)  # a fork has the environment of the time when the first one was made
    serve_calls(connection)
