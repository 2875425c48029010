"""The environment of a one-machine Ray cluster that stays on loopback: for the demo and the tests only.

A real deployment must not have it. UCX_NET_DEVICES=lo, for one, turns RDMA off.
"""

import os
from pathlib import Path


def local_environment(scratch_home: Path) -> dict[str, str]:
    """Ray probes cloud metadata addresses, whatever its usage setting, unless HOME has a bootstrap config."""
    (scratch_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = Path.home()
    caches = {
        "XDG_CACHE_HOME": str(home / ".cache"),  # models
        "TRITON_HOME": str(home),
        "FLASHINFER_WORKSPACE_BASE": str(home),
    }
    return {key: os.environ.get(key, default) for key, default in caches.items()} | {
        "HOME": str(scratch_home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this makes the node's address 127.0.0.1
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # the default 5 s is too short on a busy host
        "OMP_WAIT_POLICY": "PASSIVE",  # on shared cores, a spinning thread holds up the one it waits for
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "UCX_NET_DEVICES": "lo",
    }
