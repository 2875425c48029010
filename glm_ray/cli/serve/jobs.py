"""What the command gives each child to do. They are apart from the children, whose imports take seconds."""

from typing import Any

import msgspec


class PrepareJob(msgspec.Struct):
    args: dict[str, Any]
    deployments: dict[str, dict[str, Any]]
    http_host: str
    chooses_layout: bool


class DriverJob(msgspec.Struct):
    config: dict[str, Any]
    address: str | None  # None starts a private cluster
    ray_folder: str  # for a private cluster's sockets and logs
    drain_timeout_s: float
    http_flags: dict[str, Any]  # --host and --port, if given. A running Serve must already have them
