"""A Ray cluster with a token, whose nodes are the hosts of a `Network`. As a program, it is one of those nodes.

Ray finds a host's address by asking for the route to a public one. The setting that stops this also makes `ray start`
refuse to add a node, so nodes are started through Ray's `Node`, and told their addresses.
"""

import json
import secrets
import signal
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_GCS_PORT = 6379
_AS_DRIVER = "import json, ray; ray.init(namespace='serve', log_to_driver=False); print('result:', json.dumps({}))"
_GROUPS = "[group['name'] for group in ray.util.placement_group_table().values() if group['state'] != 'REMOVED']"
_ACTORS = "[actor['ActorClassName'] for actor in ray._private.state.actors().values() if actor['State'] != 'DEAD']"


class RayHosts:
    def __init__(self, network):
        self._network, self._token, self.head = network, secrets.token_hex(), None

    def add_node(self, name, variables=None, **resources):
        """The first is the head. `variables` are for all that runs on the host; `resources` are Ray's."""
        host = self._network.add_host(name)
        self.head = self.head or host
        (host.home / "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray would look for a cloud's metadata
        host.environment |= {
            "PYTHONPATH": f"{_ROOT / 'tests/support/start_up'}:{_ROOT}",
            "PYTHONUNBUFFERED": "1",
            "RAY_ADDRESS": f"{self.head.address}:{_GCS_PORT}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
            "RAY_TMPDIR": "/tmp",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
            "RAY_prestart_worker_first_driver": "0",
        } | (variables or {})
        options = {"node_ip_address": host.address, "num_cpus": resources.pop("CPU", 1)}
        options |= {"num_gpus": resources.pop("GPU", 0), "resources": resources}
        if host is self.head:
            options |= {"gcs_server_port": _GCS_PORT, "include_dashboard": False}
        else:
            options |= {"gcs_address": host.environment["RAY_ADDRESS"]}
        with (log := host.folder / "node.log").open("w") as errors:
            node = host.start(
                sys.executable, "-m", __name__, json.dumps(options), stdout=subprocess.PIPE, stderr=errors
            )
        assert b"joined\n" in node.stdout, log.read_text()
        return host

    def evaluate(self, expression):
        """Its value in a driver on the head, by way of JSON."""
        output = self.head.output(sys.executable, "-c", _AS_DRIVER.format(expression))
        return json.loads(output.partition("result:")[2].splitlines()[0])

    def actors(self):
        """The classes of those that are not dead."""
        return self.evaluate(_ACTORS)

    def placement_groups(self):
        return self.evaluate(_GROUPS)


if __name__ == "__main__":
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    given = json.loads(sys.argv[1])
    Node(RayParams(object_store_memory=100 * 2**20, **given), head="gcs_address" not in given)
    print("joined")
    signal.pause()
