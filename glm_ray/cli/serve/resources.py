"""Refuses deployments that ask for more than a private cluster has. Serve would wait for nodes that never come."""

from collections import Counter

import ray
from ray.serve.context import _get_global_client
from ray.serve.schema import ApplicationDetails

from glm_ray.errors import DeploymentError

_ROUNDING_SLACK = 1e-6  # shares of a CPU or a GPU are added up as floats


def check_resources(applications: dict[str, ApplicationDetails]) -> None:
    """Of the applications that have been built so far."""
    needs = {
        f"{name} of {application.name}": _needs_of(name, application.name, deployment.target_num_replicas)
        for application in applications.values()
        for name, deployment in application.deployments.items()
    }
    available = ray.cluster_resources()
    for resource, total in sum(needs.values(), Counter[str]()).items():
        if total > available.get(resource, 0) + _ROUNDING_SLACK:
            shares = ", ".join(f"{name} needs {need[resource]:g}" for name, need in needs.items() if need[resource])
            raise DeploymentError(
                f"This host has {available.get(resource, 0):g} of the resource {resource}, and the config asks for "
                f"{total:g}: {shares}. Lower their num_replicas or ray_actor_options, or give --address of a cluster."
            )


def _needs_of(deployment: str, application: str, num_replicas: int) -> Counter[str]:
    client = _get_global_client()
    assert client
    replica = client.get_deployment_info(deployment, application)[0].replica_config
    needs = Counter[str]()
    for bundle in replica.placement_group_bundles or [replica.resource_dict]:
        needs.update({resource: amount * num_replicas for resource, amount in bundle.items()})
    return needs
