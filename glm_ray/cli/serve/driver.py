"""The child that is Ray's driver. It deploys a config, reports the start, and drains when its stdin closes."""

import logging
import os
import shlex
import sys
import sysconfig
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.job_config import JobConfig
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationDetails, ServeDeploySchema

from glm_ray.cli.serve.events import Activity, Emit, Notice, Ready, TakingRequests, run_child
from glm_ray.cli.serve.jobs import DriverJob
from glm_ray.cli.serve.listening import local_url
from glm_ray.cli.serve.resources import check_resources
from glm_ray.config.serve_config import own_entries
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.tools.rollout.cluster import Cluster, connected, failure_of

_POLL_PERIOD_S = 0.5
_WATCH_PERIOD_S = 2.0
_ADMISSION_TIMEOUT_S = 5.0
_OBJECT_STORE_BYTES = 2**28  # no tensor goes through it. Ray would take 30% of the host's memory


class Driver:
    """Runs a config's applications on the cluster that this process is connected to."""

    def __init__(self, job: DriverJob, cluster: Cluster, emit: Emit, stop_requested: threading.Event) -> None:
        self._job, self._cluster, self._emit, self._stop_requested = job, cluster, emit, stop_requested
        self._configs = {config.get("name", "default"): config for config in job.config["applications"]}
        self._takes_requests = False

    def run(self) -> None:
        self._deploy()
        try:
            if self._wait_until_ready():
                self._emit(self._ready_event())
                self._wait_for_stop()
            if self._takes_requests:
                self._drain()
        finally:
            if self._job.address:
                self._remove_applications()

    def _deploy(self) -> None:
        if self._cluster.details():
            self._check_running_serve()
        else:
            self._cluster.start_serve(self._job.config)
        if self._job.address:
            self._cluster.apply(dict(self._configs))
        else:
            _serve_client().deploy_apps(ServeDeploySchema.model_validate(self._job.config))
        self._emit(Activity("Ray", f"running at {_cluster_address()}", is_done=True))

    def _check_running_serve(self) -> None:
        """What is on the cluster is someone else's, and must be neither replaced nor removed at the end."""
        details = self._cluster.details()
        assert details
        for key, value in self._job.http_flags.items():
            if (in_force := getattr(details.http_options, key, None)) != value:
                raise CommandError(f"Serve already runs on this cluster, with the {key} {in_force}. Leave out --{key}.")
        routes = {config.get("route_prefix", "/") for config in self._configs.values()} - {None}
        for name, application in details.applications.items():
            if name in self._configs:
                raise CommandError(
                    f"The cluster already has an application named {name}. Choose another --name and "
                    "--route-prefix, or change that one with `glm-ray rollout`."
                )
            if application.route_prefix in routes:
                raise CommandError(
                    f"The application {name} already has the route {application.route_prefix}. "
                    "Choose another --route-prefix."
                )

    def _applications(self) -> dict[str, ApplicationDetails]:
        """All of a private cluster's are this command's, also those that a rollout has added."""
        applications = self._cluster.applications()
        if self._job.address:
            return {name: applications[name] for name in self._configs if name in applications}
        return applications

    def _wait_until_ready(self) -> bool:
        """False if it is told to stop first."""
        checked_counts: list[int] = []  # of each deployment's replicas. A start can be polled thousands of times
        while not self._stop_requested.wait(_POLL_PERIOD_S):
            applications = self._applications()
            if missing := self._configs.keys() - applications.keys():
                raise CommandError(f"The application {min(missing)} was removed from the cluster while it started.")
            if not self._job.address and (counts := _target_counts(applications)) != checked_counts:
                check_resources(applications)
                checked_counts = counts
            readiness = [self._report_start(application) for application in applications.values()]
            if all(readiness):
                return True
        return False

    def _report_start(self, application: ApplicationDetails) -> bool:
        """Returns whether it is ready."""
        if application.status == "DEPLOY_FAILED":
            raise DeploymentError(failure_of(application))
        if "Admission" not in application.deployments:  # it is still being built, or it serves no model
            is_ready = takes_requests = application.status == "RUNNING"
        elif start_up := ask_admission(application, "start_up"):
            for replica_id, phases in start_up.phases.items():
                self._emit(Activity(replica_id, "; ".join(dict.fromkeys(phases)), is_done=phases == ["ready"]))
            takes_requests = start_up.is_ready and start_up.num_ingresses > 0
            has_all_ingresses = start_up.num_ingresses >= _running_replicas(application, "Ingress")
            is_ready = application.status == "RUNNING" and takes_requests and has_all_ingresses
        else:
            is_ready = takes_requests = False
        if takes_requests and not self._takes_requests:
            self._takes_requests = True
            self._emit(TakingRequests())
        self._emit(Activity(application.name, "running" if is_ready else self._waiting_for(application), is_ready))
        return is_ready

    def _waiting_for(self, application: ApplicationDetails) -> str:
        """The cluster may have no free GPU, or no node with the labels that a deployment asks for."""
        messages = [deployment.message for deployment in application.deployments.values()]
        unplaced = [message for message in messages if "to be scheduled" in message]
        return " ".join(unplaced[0].split()) if unplaced else "starting its processes"

    def _ready_event(self) -> Ready:
        details = self._cluster.details()
        assert details and details.http_options
        applications = [details.applications[name] for name in self._configs]
        first = next((found for found in applications if "Admission" in found.deployments), applications[0])
        options = details.http_options
        if self._job.address:
            root = self._cluster.http_root()
        else:
            root = local_url(str(options.host), options.port, is_tls=bool(options.ssl_certfile))
        args = self._configs[first.name].get("args", {})
        model = args.get("served_model_name") or args.get("model")
        if isinstance(model, list):
            model = model[0]
        url = root + (options.root_path + (first.route_prefix or "")).rstrip("/")
        return Ready(url, model and str(model), None if self._job.address else _rollout_command())

    def _wait_for_stop(self) -> None:
        while not self._stop_requested.wait(_WATCH_PERIOD_S):
            if not self._job.address:
                _check_private_cluster()
                continue
            with suppress(RayError):  # Serve's controller is restarting, and the application goes on serving
                if not self._applications():
                    raise CommandError("Its application is no longer on the cluster: it was removed, or rolled over.")

    def _drain(self) -> None:
        deadline_s = time.monotonic() + self._job.drain_timeout_s
        while (num_open := self._drain_step()) != 0:
            if time.monotonic() > deadline_s:
                self._emit(Notice(f"--drain-timeout ({self._job.drain_timeout_s:g} s) is over: open requests are cut."))
                return
            self._emit(Activity("Stop", f"open requests: {num_open}" if num_open else "refusing new requests"))
            time.sleep(_POLL_PERIOD_S)
        if not self._job.address:
            _drain_proxies(deadline_s)
        self._emit(Activity("Stop", "every request has finished", is_done=True))

    def _drain_step(self) -> int | None:
        """How many requests are open, or None if that is not known yet. Each call tells a new Admission too."""
        counts = [
            ask_admission(application, "drain")
            for application in self._applications().values()
            if "Admission" in application.deployments and _running_replicas(application, "Ingress")
        ]
        return None if None in counts else sum(counts)

    def _remove_applications(self) -> None:
        self._emit(Activity("Remove", ", ".join(self._configs)))
        _serve_client().delete_apps(list(self._configs), blocking=False)
        while self._applications():
            time.sleep(_POLL_PERIOD_S)
        self._emit(Activity("Remove", ", ".join(self._configs), is_done=True))


def _serve_client() -> Any:
    return _get_global_client()


def _cluster_address() -> str:
    return ray.get_runtime_context().gcs_address


def _target_counts(applications: dict[str, ApplicationDetails]) -> list[int]:
    deployments = (deployment for found in applications.values() for deployment in found.deployments.values())
    return [deployment.target_num_replicas for deployment in deployments]


def _running_replicas(application: ApplicationDetails, deployment: str) -> int:
    details = application.deployments.get(deployment)
    return sum(replica.state == "RUNNING" for replica in details.replicas) if details else 0


def ask_admission(application: ApplicationDetails, method: str) -> Any:
    """None if it is not there to answer."""
    if _running_replicas(application, "Admission"):
        with suppress(TimeoutError, RayError, RayServeException, KeyError):
            handle = serve.get_deployment_handle("Admission", application.name)
            return getattr(handle, method).remote().result(timeout_s=_ADMISSION_TIMEOUT_S)
    return None


def _drain_proxies(deadline_s: float) -> None:
    """A proxy may still hold the end of a reply for a slow reader, or a request to another application."""
    with suppress(RayError, RayServeException):  # Serve may have been shut down already
        for proxy in ray.get(_serve_client()._controller.get_proxies.remote()).values():
            ray.get(proxy.update_draining.remote(True))
            while not ray.get(proxy.is_drained.remote()) and time.monotonic() < deadline_s:
                time.sleep(_POLL_PERIOD_S)


def _rollout_command() -> str:
    """Ray keeps a private cluster's token in the scratch home, where no other process would look."""
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": _cluster_address()}
    if (token := Path.home() / ".ray/auth_token").exists():
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    program = Path(sysconfig.get_path("scripts"), "glm-ray")
    return shlex.join(["env", *map("=".join, variables.items()), str(program), "rollout", "CONFIG"])


def _start_private_cluster(job: DriverJob) -> None:
    """Nothing shuts it down: the command kills its processes, which Ray also ties to this one's life."""
    # Ray puts the current folder first on its workers' path, where a file could shadow a library, unless the job is a
    # Ray Client's. Only other applications than glm-ray's may need that folder.
    has_only_glm_ray = own_entries(job.config) == job.config["applications"]
    ray.init(
        address="local",
        namespace="serve",
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.WARNING,
        job_config=JobConfig(_client_job=has_only_glm_ray),
        _temp_dir=job.ray_folder,
    )


def _check_private_cluster() -> None:
    """Serving goes on without Ray's other processes, such as the dashboard's."""
    node: Any = ray._private.worker._global_node
    for name, process in node.dead_processes():
        if name in ("raylet", "gcs_server"):
            raise CommandError(f"Ray's {name} has ended with status {process.returncode}.")


def drive(job: DriverJob, emit: Emit) -> None:
    stop_requested = threading.Event()

    def wait_for_end_of_stdin() -> None:
        os.read(sys.stdin.fileno(), 1)  # not sys.stdin itself, whose lock a daemon thread must not hold at exit
        stop_requested.set()

    threading.Thread(target=wait_for_end_of_stdin, daemon=True).start()
    if not job.address:
        _start_private_cluster(job)
    with connected(job.address) if job.address else nullcontext():
        if not stop_requested.is_set():
            Driver(job, Cluster(), emit, stop_requested).run()


if __name__ == "__main__":
    run_child(drive, DriverJob)
