"""A private Ray cluster on loopback, for the benchmarks that go through HTTP."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from glm_ray.cli.serve.private_ray import private_environment

PORT = 8765
BENCH = [sys.executable, "-m", "glm_ray", "bench"]  # it need not be installed

Deploy = Callable[[str, dict[str, Any], list[dict[str, Any]]], None]  # import_path, args, deployments


@contextmanager
def private_cluster() -> Iterator[Deploy]:
    """Deploying does what `serve run` of a new or changed file does. The first time, it waits until all runs."""
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(private_environment(Path(home)))
        import ray  # only now, since it reads the environment on import
        from ray import serve
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema

        def deploy(import_path: str, args: dict[str, Any], deployments: list[dict[str, Any]]) -> None:
            is_first, client = not serve.status().applications, _get_global_client()
            assert client is not None
            application = {"name": "glm-ray", "import_path": import_path, "args": args, "deployments": deployments}
            client.deploy_apps(ServeDeploySchema.model_validate({"applications": [application]}))
            while is_first and (state := serve.status().applications["glm-ray"]).status != "RUNNING":
                if state.status == "DEPLOY_FAILED":
                    raise RuntimeError(state)
                time.sleep(0.2)

        ray.init(address="local", include_dashboard=False, log_to_driver=False)
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": PORT})
            yield deploy
        finally:
            ray.shutdown()
