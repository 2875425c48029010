"""`make serve`: runs `serve run CONFIG` on a private, local Ray cluster, and exits with the cause if it fails.

`serve run` alone only logs a failed start, and then waits for ever.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from pathlib import Path

import yaml

from scripts.local_ray import local_environment


def _base_url(config_path: str) -> str:
    """Also checks what would otherwise fail late, and obscurely."""
    try:
        config = yaml.safe_load(Path(config_path).read_bytes())
        prefix = config["applications"][0].get("route_prefix") or ""
    except (OSError, yaml.YAMLError) as error:
        sys.exit(f"Can't read {config_path}: {error}")
    except (LookupError, TypeError, AttributeError):
        sys.exit(f"{config_path} is not a Serve config: it has no list of `applications`.")
    options = config.get("http_options") or {}
    host, port = options.get("host", "127.0.0.1"), int(options.get("port", 8000))
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        sys.exit(
            f"Can't listen on {host}:{port} ({os.strerror(error.errno or 0)}). Change http_options in {config_path}."
        )
    return f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}{prefix.rstrip('/')}"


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


def _supervise(process: subprocess.Popen[bytes], base_url: str, started_s: float) -> str:
    """Returns only on failure, with its cause."""
    while not _is_ready(base_url) and process.poll() is None:
        if cause := _failure():
            return cause
        time.sleep(1)
    if process.poll() is None:
        print(f"\nglm-ray is ready at {base_url}/v1 after {time.monotonic() - started_s:.0f} s. Ctrl-C stops it.\n")
    return f"`serve run` ended with status {process.wait()}; its output is above."


def main(config_path: str) -> None:
    started_s = time.monotonic()
    base_url = _base_url(config_path)
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="glm-ray-home-") as home:
        os.environ.update(local_environment(Path(home)))
        import ray  # it reads the environment on import

        print("Starting Ray.")
        ray.init(address="local", include_dashboard=False, log_to_driver=False)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put its own handler there
        command = [
            shutil.which("serve", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
            or "serve",
            "run",
            config_path,
        ]
        process = subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address})
        try:
            cause = _supervise(process, base_url, started_s)
        except KeyboardInterrupt:
            cause = None
        finally:
            process.kill()
            process.wait()
            ray.shutdown()
    if cause:
        sys.exit(f"\nglm-ray failed: {cause}")


if __name__ == "__main__":
    main(sys.argv[1])
