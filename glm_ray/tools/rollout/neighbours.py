"""The identity of what a rollout must not disturb: other Serve applications, and servers named by their URL."""

import hashlib
import json
from contextlib import suppress

from ray.serve.schema import ApplicationDetails, ServeApplicationSchema

from glm_ray.errors import CommandError
from glm_ray.tools.bench.bench import Models
from glm_ray.tools.bench.server import Server
from glm_ray.tools.rollout.configs import flatten
from glm_ray.tools.rollout.record import Identity


def _digest(config: ServeApplicationSchema) -> str:
    values = config.model_dump() | {"deployments": {each.name: each.model_dump() for each in config.deployments}}
    return hashlib.sha256(json.dumps(sorted(flatten(values)), default=repr).encode()).hexdigest()[:16]


def _of_application(application: ApplicationDetails) -> Identity:
    """A deployment that scales itself may change its processes at any time."""
    config, processes = application.deployed_app_config, {}
    for name, deployment in application.deployments.items():
        replicas = sorted(f"{each.replica_id} (pid {each.pid} on {each.node_ip})" for each in deployment.replicas)
        is_fixed = (
            isinstance(deployment.deployment_config.num_replicas, int) and not application.external_scaler_enabled
        )
        processes[name] = replicas if is_fixed else "autoscaled"
    return {
        "problem": None if application.status == "RUNNING" else f"is {application.status.value}",
        "route": application.route_prefix,
        "config": config and _digest(config),
        "processes": processes,
    }


async def _of_url(url: str) -> Identity:
    """It gets no API key. Where a server shows its models or its start time, a swap or a restart shows too."""
    identity: Identity = {"problem": None, "models": None, "start_time": None}
    async with Server(url) as server:
        try:
            for path in ("/ready", "/health", ""):
                if (status := (await server.fetch(path))[0]) not in (401, 403, 404, 405):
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
