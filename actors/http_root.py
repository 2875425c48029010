"""Where other hosts reach Serve's proxy."""

from collections.abc import Mapping
from typing import Any

from yarl import URL


def http_root(http_options: Mapping[str, Any], head_ip: str | None) -> str:
    """A proxy that listens on every interface is given the head's address."""
    host = head_ip if http_options["host"] in ("0.0.0.0", "::", None) else http_options["host"]
    scheme = "https" if http_options.get("ssl_certfile") else "http"
    return str(URL.build(scheme=scheme, host=str(host), port=http_options["port"]))
