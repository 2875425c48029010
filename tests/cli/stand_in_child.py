"""Stands in for both children of `glm-ray serve`. The model's name is a folder, whose files say how it behaves."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from glm_ray.cli.serve.events import Activity, LayoutChosen, Ready, TakingRequests, run_child
from glm_ray.errors import DeploymentError


def _wait_while(path):
    while path.exists():
        time.sleep(0.02)


def work(job, emit):
    if "args" in job:
        Path(job["args"]["model"], "prepared").touch()
        emit(LayoutChosen({"tensor_parallel_size": 2}))
        return
    folder = Path(job["config"]["applications"][0]["args"]["model"])
    worker = subprocess.Popen(["sleep", "600"], process_group=0)  # as Ray's workers have groups of their own
    facts = {"job": job, "environment": dict(os.environ), "pids": [os.getpid(), worker.pid]}
    (folder / "facts.json").write_text(json.dumps(facts))
    print("INFO 2026-01-01 00:00:00,000 glm-ray_Decode abc -- mere chatter")
    print("WARNING 2026-01-01 00:00:00,000 glm-ray_Decode abc -- a planted warning")
    emit(Activity("decode-0", "loading layer 1 of 2"))
    if (folder / "fail").exists():
        raise DeploymentError("A planted cause.")
    if (folder / "crash").exists():
        os.write(2, b"a planted crash\n")
        os._exit(7)
    _wait_while(folder / "loading")
    emit(TakingRequests())
    emit(Ready("http://127.0.0.1:1234", "it's", None))
    sys.stdin.read()
    emit(Activity("Stop", "open requests: 1"))
    _wait_while(folder / "streaming")
    (folder / "drained").touch()


if __name__ == "__main__":
    run_child(work, dict)
