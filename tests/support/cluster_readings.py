"""What a `Cluster` reports, less the ids that differ between runs. As a program, it prints a real cluster's."""

import json

from glm_ray.tools.rollout.cluster import Cluster
from glm_ray.tools.rollout.configs import flatten


def comparable_config(config):
    """Serve orders some of a config's lists anew in each process, and `flatten` sorts those."""
    return {".".join(path): value for path, value in flatten(config)}


def readings(cluster):
    with cluster.exclusive_session(None, "a test"):
        [(node_id, node)] = cluster.nodes().items()
        return {
            "applications": {
                name: {
                    "status": details.status.value,
                    "route": details.route_prefix,
                    "replicas": {name: len(deployment.replicas) for name, deployment in details.deployments.items()},
                    "commit": cluster.commit_of(name),
                    "held_gpus": cluster.held_gpus(name).get(node_id),
                }
                for name, details in cluster.applications().items()
            },
            "configs": comparable_config(cluster.configs()),
            "gpus": node.gpus,
            "free_gpus": cluster.free_gpus()[node_id],
            "gpu_limit_watts": cluster.gpus(node_id, {})[0].limit_watts,
            "http_host": cluster.http_host({}),
            "uses_haproxy": cluster.uses_haproxy(),
        }


if __name__ == "__main__":
    print(json.dumps(readings(Cluster())))
