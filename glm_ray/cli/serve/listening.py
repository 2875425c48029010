"""Where the server listens, and the checks of that which would otherwise fail late and obscurely."""

import os
import socket
from typing import Any

from glm_ray.api.http.keys import KEYS_VARIABLE, is_loopback
from glm_ray.cli.source import Source
from glm_ray.config.serve_config import Application
from glm_ray.errors import CommandError

DEFAULT_PORT = 8000
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def has_key(application: Application) -> bool:
    return bool(application.settings.api_key_file) or KEYS_VARIABLE in os.environ | application.ingress_variables


def http_options(source: Source, flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, then the file, and then loopback, unless every application has an API key."""
    entries, applications = source.config["applications"], source.applications
    are_all_guarded = len(applications) == len(entries) and all(map(has_key, applications))
    defaults = {"host": "0.0.0.0" if are_all_guarded else "127.0.0.1", "port": DEFAULT_PORT}
    return defaults | (source.config.get("http_options") or {}) | flags


def check_keys_for(host: str, applications: list[Application]) -> None:
    for application in applications:
        required = application.settings.require_api_key
        if has_key(application) or required is False or (required == "auto" and is_loopback(host)):
            continue
        reason = "require_api_key is true" if required is True else f"HTTP would listen on {host!r}, beyond loopback"
        raise CommandError(
            f"{reason}, but there is no API key. Set {KEYS_VARIABLE}, or give --api-key-file. "
            "To serve without a key, add --no-require-api-key."
        )


def check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise CommandError(f"Can't listen on {host}:{port}: {cause}. Choose another --port or --host.") from None


def local_url(host: str, port: int, is_tls: bool = False) -> str:
    """How a client on this host reaches the server."""
    host = _LOOPBACK_OF.get(host, host)
    return f"{'https' if is_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
