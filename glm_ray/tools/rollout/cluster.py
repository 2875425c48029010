"""What a rollout reads from Ray and Serve, and its one way of writing to them.

tests/support/fake_cluster.py overrides each method that calls Ray, so a new one needs its counterpart there.
"""

import logging
import os
import re
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ray
from ray._private.state import actors, available_resources_per_node
from ray.exceptions import RayTaskError
from ray.serve._private.api import serve_start
from ray.serve.config import ProxyLocation, gRPCOptions
from ray.serve.context import _get_global_client
from ray.serve.schema import ApplicationDetails, ServeDeploySchema, ServeInstanceDetails
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from yarl import URL

from glm_ray.actors.capacity import cluster_kind
from glm_ray.actors.exposure import http_host
from glm_ray.actors.http_root import http_root
from glm_ray.config import hardware
from glm_ray.config.settings import Settings
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.power.telemetry import GpuFacts, survey_gpus
from glm_ray.tools.rollout.lock import locked

Config = dict[str, Any]  # of one application
Changes = dict[str, Config | None]  # by name; None deletes
_SURVEY_TIMEOUT_S = 120.0
_READING_TIMEOUT_S = 600.0
_Result = TypeVar("_Result")


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Joins a cluster that is running. It never starts one."""
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    try:
        if address != "auto":  # Ray would go on trying for minutes
            place = URL(f"//{address}" if "://" not in address else "")
            if not (place.host and place.port):
                raise ValueError("it should be the head's host and port, such as 10.0.0.1:6379")
            socket.create_connection((place.host, place.port), timeout=10).close()
        ray.init(address, namespace="serve", log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise CommandError(
            f"Can't join a Ray cluster at {address}: {' '.join(str(error).split()).rstrip('.')}. "
            "Run this on one of the cluster's nodes, and name it with --address."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def failure_of(application: ApplicationDetails) -> str:
    """The application's own error, without the colours and the traceback that Serve puts around it."""
    deployments = application.deployments.values()
    failed = [deployment for deployment in deployments if deployment.status in ("DEPLOY_FAILED", "UNHEALTHY")]
    message = re.sub(r"\x1b\[\d+m", "", failed[0].message if failed else application.message)
    causes = re.findall(r"DeploymentError: (.*)", message)
    return causes[-1] if causes else message.strip()


class Cluster:
    @contextmanager
    def exclusive_session(self, address: str | None, lock_holder: str) -> Iterator[None]:
        """Joins the cluster and holds its rollout lock."""
        with connected(address), locked(lock_holder):
            yield

    def details(self) -> ServeInstanceDetails | None:
        """None if Serve is not running."""
        client = _get_global_client(raise_if_no_controller_running=False)
        return ServeInstanceDetails(**client.get_serve_details()) if client else None

    def applications(self) -> dict[str, ApplicationDetails]:
        return details.applications if (details := self.details()) else {}

    def configs(self) -> dict[str, Config]:
        """The configs of the applications that a config file made, but for those that are being deleted."""
        return {
            name: application.deployed_app_config.model_dump(exclude_unset=True)
            for name, application in self.applications().items()
            if application.deployed_app_config and application.source == "declarative"
            if application.status != "DELETING"
        }

    def commit_of(self, application: str) -> str | None:
        """The commit that its builder pinned. Serve's controller knows it even while the application is down."""
        details, client = self.applications().get(application), _get_global_client()
        if not (client and details and "Admission" in details.deployments):
            return None
        admission, _ = client.get_deployment_info("Admission", application)
        for argument in admission.replica_config.init_args or ():
            if isinstance(argument, Settings):
                return vars(argument).get("revision")  # settings that an older release has pickled lack the field
        return None

    def apply(self, changes: Changes) -> None:
        """Serve deletes whatever a config leaves out, so all else is read afresh and sent back."""
        details = self.details()
        assert details
        applications = [config for config in (self.configs() | changes).values() if config]
        config = {"applications": applications, "target_capacity": details.target_capacity}
        self._deploy(ServeDeploySchema.model_validate(config))

    def _deploy(self, config: ServeDeploySchema) -> None:
        client = _get_global_client()
        assert client
        client.deploy_apps(config)

    def start_serve(self, config: dict[str, Any]) -> None:
        """Starts Serve with the cluster-wide options of this config file, as `serve run` would."""
        schema = ServeDeploySchema.model_validate(config)
        serve_start(
            http_options=schema.http_options.model_dump(),
            proxy_location=schema.proxy_location,
            grpc_options=gRPCOptions(**schema.grpc_options.model_dump()),
            global_logging_config=schema.logging_config,
            global_tracing_config=schema.tracing_config,
            controller_options=schema.controller_options,
        )

    def http_host(self, config: dict[str, Any]) -> str | None:
        """Where Serve listens, or will once `start_serve` has had this file. None: it has no HTTP."""
        if self.details():
            return http_host()
        schema = ServeDeploySchema.model_validate(config)
        return None if schema.proxy_location == ProxyLocation.Disabled else schema.http_options.host

    def http_root(self) -> str:
        details = self.details()
        assert details and details.http_options
        return http_root(dict(details.http_options), details.controller_info.node_ip)

    def uses_haproxy(self) -> bool:
        return any("HAProxy" in actor["ActorClassName"] for actor in actors(actor_state_name="ALIVE").values())

    def nodes(self) -> dict[str, hardware.Node]:
        return {node["NodeID"]: hardware.Node.of(node["Resources"]) for node in ray.nodes() if node["Alive"]}

    def kind(self) -> hardware.ClusterKind:
        return cluster_kind()

    def free_gpus(self) -> dict[str, float]:
        return {node: resources.get("GPU", 0) for node, resources in available_resources_per_node().items()}

    def held_gpus(self, application: str) -> dict[str, float]:
        """How many GPUs its replicas hold on each node. A node where its shards run on the CPU is listed with 0."""
        held: defaultdict[str, float] = defaultdict(float)
        for group in ray.util.placement_group_table().values():
            if group["state"] == "CREATED" and group["name"].startswith(f"SERVE_REPLICA::{application}#"):
                for index, bundle in group["bundles"].items():
                    held[group["bundles_to_node_id"][index]] += bundle.get("GPU", 0)
        return dict(held)

    def run_as_builder(self, work: Callable[[], _Result], config: Config) -> _Result:
        """Runs `work` on this node, in a builder's environment: Ray's, plus the config's variables such as HF_TOKEN."""
        task: Any = ray.remote(lambda: work())
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        environment = {"env_vars": config.get("runtime_env", {}).get("env_vars", {})}
        result = task.options(num_cpus=0, scheduling_strategy=here, runtime_env=environment).remote()
        if not ray.wait([result], timeout=_READING_TIMEOUT_S)[0]:
            raise CommandError(f"The model's config and tokenizer did not arrive in {_READING_TIMEOUT_S:g} s.")
        try:
            return ray.get(result)
        except RayTaskError as error:
            raise (error.cause if isinstance(error.cause, DeploymentError) else error) from None

    def gpus(self, node_id: str, runtime_env: dict[str, Any]) -> list[GpuFacts]:
        """NVML is read on the node itself, by a task that takes no GPU."""
        task: Any = ray.remote(survey_gpus)
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        result = task.options(num_cpus=0, scheduling_strategy=there, runtime_env=runtime_env).remote()
        return ray.get(result, timeout=_SURVEY_TIMEOUT_S)
