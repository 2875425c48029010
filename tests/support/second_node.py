"""Joins the Ray cluster at $RAY_ADDRESS as a node with the resource `second`, until its input ends.

`ray start` refuses to add a node under the settings that keep a cluster on loopback.
"""

import os
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    ports = dict.fromkeys(["min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
    sizes = {"num_cpus": 1, "resources": {"second": 1}, "object_store_memory": 100 * 2**20}
    Node(RayParams(gcs_address=os.environ["RAY_ADDRESS"], node_ip_address="127.0.0.1", **ports, **sizes), head=False)
    sys.stdin.read()
