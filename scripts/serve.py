"""`make serve`: runs `serve run CONFIG` on a private, local Ray cluster, and exits with the cause if it fails.

`serve run` alone only logs a failed start, and then waits for ever.
"""

import os
import shlex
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
from typing import Any

import yaml

from glm_ray.config import serve_config
from glm_ray.errors import DeploymentError
from scripts.local_ray import local_environment


def _local_config(config: dict[str, Any], scratch: Path) -> tuple[str, str]:
    """The file to run and its base URL, after the checks that would otherwise fail late, and obscurely.

    It gets a host if it names none, since Serve would listen on all interfaces.
    """
    config["http_options"] = {"host": "127.0.0.1"} | (config.get("http_options") or {})
    host, port = config["http_options"]["host"], config["http_options"].get("port", 8000)
    is_ipv6 = ":" in str(host)
    try:
        socket.create_server((host, int(port)), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise DeploymentError(f"Can't listen on {host}:{port}: {error}. Change http_options.") from None
    (path := scratch / "config.yaml").write_text(yaml.safe_dump(config))
    prefix = config["applications"][0].get("route_prefix") or ""
    local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return str(path), f"http://{f'[{local}]' if is_ipv6 else local}:{port}{prefix.rstrip('/')}"


def _is_ready(base_url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{base_url}/ready", timeout=5):
            return True
    except OSError:
        return False


def _failure() -> str | None:
    from glm_ray.tools.rollout.cluster import Cluster, failure_of

    failed = (each for each in Cluster().applications().values() if each.status == "DEPLOY_FAILED")
    return next(map(failure_of, failed), None)


def _rollout_command() -> str:
    """Ray keeps this cluster's token in the scratch home, where no other process would look."""
    import ray

    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    if (token := Path.home() / ".ray/auth_token").exists():
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    program = Path(sysconfig.get_path("scripts"), "glm-ray")
    return shlex.join(["env", *map("=".join, variables.items()), str(program), "rollout", "CONFIG"])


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
            print(f"\nTo change it while it serves:\n  {_rollout_command()}")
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
    import ray  # not at the top, since it reads the environment on import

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


def main(path: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="glm-ray-home-") as home:
        try:
            config = serve_config.load(path)  # while `~` is still the user's
            os.environ.update(local_environment(Path(home)))
            serve_config.check(config)
            cause = _run(*_local_config(config, Path(home)))
        except DeploymentError as error:
            sys.exit(str(error))
    if cause:
        sys.exit(f"\nglm-ray failed: {cause}")


if __name__ == "__main__":
    main(Path(os.path.expanduser(sys.argv[1])))
