"""The environment of a Ray cluster of one host, whose links stay on loopback and which probes nothing outside.

A cluster of several hosts must never get it. GPUs lose nothing by it: the interfaces named here only carry control
traffic, while NCCL still reduces over NVLink, and UCX counts CUDA IPC as shared memory and not as a network device.
"""

import os
import site
from pathlib import Path


def private_environment(scratch_home: Path) -> dict[str, str]:
    """The variables to set before Ray is imported.

    Ray probes cloud metadata addresses, whatever its usage setting, unless HOME has a bootstrap config. So it gets a
    HOME of its own, which also receives its token, and what belongs in the user's HOME is named apart.
    """
    (scratch_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = Path.home()
    defaults = {
        "XDG_CACHE_HOME": str(home / ".cache"),  # has Hugging Face's token and models, unless HF_HOME is set
        "TRITON_HOME": str(home),
        "FLASHINFER_WORKSPACE_BASE": str(home),
        "CUDA_CACHE_PATH": str(home / ".nv/ComputeCache"),
        "PYTHONUSERBASE": site.getuserbase(),  # for `pip install --user`
        "OMP_WAIT_POLICY": "PASSIVE",  # when ranks share cores, a spinning thread holds up the one that it waits for
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # the default of 5 s is too short on a busy host
    }
    paths = {name: os.environ[name] for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH") if name in os.environ}
    users_own = {name: os.environ.get(name, default) for name, default in defaults.items()} | paths
    return {name: os.path.expanduser(value) for name, value in users_own.items()} | {
        "HOME": str(scratch_home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this makes the node's address 127.0.0.1
        "RAY_prestart_worker_first_driver": "0",  # Ray would start an idle worker for each of up to hundreds of cores
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "UCX_NET_DEVICES": "lo",
    }
