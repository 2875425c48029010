"""`make serve`: runs `serve run CONFIG` on a private, local Ray cluster, and exits with the cause if it fails.

`serve run` alone only logs a failed start, and then waits for ever.
"""

import copy
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import yaml

from scripts.local_ray import local_environment


def _local_config(config_path: str, scratch: Path) -> tuple[str, str]:
    """The file to run and its base URL, after the checks that would otherwise fail late, and obscurely.

    The file is a copy if it names no host, since Serve would listen on all interfaces, or a path under `~`, since
    HOME is about to change.
    """
    try:
        original = yaml.safe_load(Path(config_path).read_bytes())
        config = copy.deepcopy(original)
        for args in (application.get("args") or {} for application in config["applications"]):
            for key in ("model", "api_key_file"):
                if isinstance(args.get(key), str):
                    args[key] = os.path.expanduser(args[key])
        prefix = config["applications"][0].get("route_prefix") or ""
        config["http_options"] = {"host": "127.0.0.1"} | (config.get("http_options") or {})
    except (OSError, yaml.YAMLError) as error:
        sys.exit(f"Can't read {config_path}: {error}")
    except (LookupError, TypeError, AttributeError):
        sys.exit(f"{config_path} is not a Serve config with a list of `applications`. See deploy.yaml.")
    host, port = config["http_options"]["host"], config["http_options"].get("port", 8000)
    try:
        socket.create_server((host, int(port))).close()
    except (OSError, ValueError, TypeError, OverflowError) as error:
        sys.exit(f"Can't listen on {host}:{port}: {error}. Change http_options in {config_path}.")
    if config != original:
        config_path = str(scratch / "config.yaml")
        Path(config_path).write_text(yaml.safe_dump(config))
    return config_path, f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}{prefix.rstrip('/')}"


def _is_ready(base_url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{base_url}/ready", timeout=5):
            return True
    except OSError:
        return False


def _failure() -> str | None:
    from ray import serve

    for application in serve.status().applications.values():
        if application.status == "DEPLOY_FAILED":
            failed = [each for each in application.deployments.values() if each.status == "DEPLOY_FAILED"]
            message = failed[0].message if failed else application.message
            return (re.findall(r"DeploymentError: (.*)", message) or [message.strip()])[-1]
    return None


def _supervise(run: subprocess.Popen[bytes], base_url: str, started_s: float, stopping: threading.Event) -> str | None:
    ready = False
    while not stopping.wait(0.5):
        if run.poll() is not None:
            return f"`serve run` ended with status {run.returncode}; its output is above."
        if ready:
            continue
        if cause := _failure():
            return cause
        if ready := _is_ready(base_url):
            elapsed_s = time.monotonic() - started_s
            print(f"\nglm-ray is ready at {base_url}/v1 after {elapsed_s:.0f} s. Ctrl-C stops it.\n", flush=True)
    return None


def _run(config_path: str, base_url: str) -> str | None:
    """Returns the cause of a failure, or None when asked to stop."""
    started_s = time.monotonic()
    stopping = threading.Event()  # an exception in the middle of Ray's start would leave its processes behind

    def catch_signals() -> None:
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(stop, lambda *_: stopping.set())

    catch_signals()
    import ray  # only now, since it reads the environment on import

    print("Starting Ray.")
    try:
        ray.init(address="local", include_dashboard=False, log_to_driver=False)
        catch_signals()  # Ray has put in handlers of its own
        search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        command = [shutil.which("serve", path=search_path) or "serve", "run", config_path]
        with subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}) as run:
            try:
                return _supervise(run, base_url, started_s, stopping)
            finally:
                run.kill()
    finally:
        ray.shutdown()


def main(config_path: str) -> None:
    with tempfile.TemporaryDirectory(prefix="glm-ray-home-") as home:
        config_path, base_url = _local_config(config_path, Path(home))
        os.environ.update(local_environment(Path(home)))
        cause = _run(config_path, base_url)
    if cause:
        sys.exit(f"\nglm-ray failed: {cause}")


if __name__ == "__main__":
    main(sys.argv[1])
