"""The identity of what a rollout must not disturb: other Serve applications, and servers named by their URL."""

import asyncio
import hashlib
import json
from collections.abc import Collection
from contextlib import suppress

from ray.serve.schema import ApplicationDetails, ServeApplicationSchema

from glm_ray.errors import CommandError
from glm_ray.tools.bench.bench import Models
from glm_ray.tools.bench.server import Server
from glm_ray.tools.rollout.cluster import Cluster
from glm_ray.tools.rollout.configs import flatten
from glm_ray.tools.rollout.record import Identity
from glm_ray.tools.rollout.watch import POLL_PERIOD_S

_SETTLING_S = 10.0


async def settled_applications(cluster: Cluster, excluded: Collection[str]) -> dict[str, ApplicationDetails]:
    """Whenever a config is sent, Serve calls every application DEPLOYING for a moment. This waits for that to pass."""
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + _SETTLING_S
    while True:
        others = {name: details for name, details in cluster.applications().items() if name not in excluded}
        if all(details.status != "DEPLOYING" for details in others.values()) or loop.time() > deadline_s:
            return others
        await asyncio.sleep(POLL_PERIOD_S)


def _digest(config: ServeApplicationSchema) -> str:
    # Serve marks an unset option with a value of another type than the option's, of which pydantic would warn.
    deployments = {deployment.name: deployment.model_dump(warnings=False) for deployment in config.deployments}
    values = config.model_dump(warnings=False) | {"deployments": deployments}
    return hashlib.sha256(json.dumps(sorted(flatten(values)), default=repr).encode()).hexdigest()[:16]


def _of_application(application: ApplicationDetails) -> Identity:
    config = application.deployed_app_config
    processes: dict[str, list[str] | str] = {}
    for name, deployment in application.deployments.items():
        if isinstance(deployment.deployment_config.num_replicas, int) and not application.external_scaler_enabled:
            processes[name] = sorted(
                f"{replica.replica_id} (pid {replica.pid} on {replica.node_ip})" for replica in deployment.replicas
            )
        else:
            processes[name] = "autoscaled"  # it may change its processes at any time
    return {
        "problem": None if application.status == "RUNNING" else f"is {application.status.value}",
        "route": application.route_prefix,
        "config": config and _digest(config),
        "processes": processes,
    }


async def _of_url(url: str) -> Identity:
    """A neighbour is sent no API key. If it shows its models or its start time without one, a swap or restart shows."""
    identity: Identity = {"problem": None, "models": None, "start_time": None}
    async with Server(url) as server:
        try:
            for path in ("/ready", "/health", ""):
                if (status := (await server.fetch(path)).status) not in (401, 403, 404, 405):
                    break
        except CommandError as error:
            return identity | {"problem": f"does not answer ({error})"}
        if status >= 400:
            return identity | {"problem": f"answers with status {status}"}
        with suppress(CommandError):
            identity["models"] = sorted(model.id for model in (await server.json("/v1/models", kind=Models)).data)
        scrape = await server.scrape()
        return identity | {"start_time": scrape and scrape.start_time()}


async def identify(applications: dict[str, ApplicationDetails], urls: list[str]) -> dict[str, Identity]:
    identities = {name: _of_application(application) for name, application in applications.items()}
    return identities | {url: await _of_url(url) for url in urls}


def disturbances(before: dict[str, Identity], after: dict[str, Identity]) -> list[str]:
    """A sentence for each neighbour that is gone, unhealthy or changed."""
    found = []
    for name, old in before.items():
        if (new := after.get(name)) is None:
            found.append(f"The neighbour {name} is gone.")
        elif new["problem"]:
            found.append(f"The neighbour {name} {new['problem']}.")
        else:
            changed = (key for key in old if old[key] != new[key])
            found += (f"The neighbour {name} has changed its {key}, from {old[key]} to {new[key]}." for key in changed)
    return found
