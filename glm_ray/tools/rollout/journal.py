"""Tells the operator what a rollout is doing and keeps its record file current, with no secret in either."""

import getpass
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from glm_ray.errors import CommandError
from glm_ray.tools.rollout.cluster import Config
from glm_ray.tools.rollout.configs import flatten
from glm_ray.tools.rollout.options import Options
from glm_ray.tools.rollout.record import Record, Step
from glm_ray.tools.saving import check_writable, save_json

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
_SHORTEST_SECRET = 6  # a shorter value is a flag or a count, and hiding it would garble other text


def _operator() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}, pid {os.getpid()}"


class Journal:
    def __init__(self, options: Options, echo: Callable[[str], None], now_s: Callable[[], float]) -> None:
        started_at = datetime.now(UTC)
        self.record = Record(
            started_at=started_at.isoformat(timespec="seconds"),
            operator=_operator(),
            config_path=str(options.config.absolute()),
        )
        self._echo, self._now_s, self._started_s = echo, now_s, now_s()
        self._secrets: set[str] = set()
        self._path = options.record
        if self._path is None and not options.is_dry_run:
            self._path = Path(f"rollout-{started_at:%Y%m%d-%H%M%S}-{os.getpid()}.json")
        if self._path:
            check_writable(self._path)

    def hide_secrets_of(self, config: Config) -> None:
        """From now on, masks the values of the config's variables whose names suggest a secret."""
        for path, value in flatten(config):
            if "env_vars" in path and _SECRET_NAME.search(path[-1]):
                parts = (part.strip() for part in str(value).split(","))
                self._secrets.update(part for part in parts if len(part) >= _SHORTEST_SECRET)
        for deployment in config.get("deployments", []):
            self.hide_secrets_of(deployment)

    def masked(self, text: str) -> str:
        """Any text may come from Ray, whose errors can quote a whole `runtime_env`."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return _URL_LOGIN.sub("***@", text)

    def say(self, text: str) -> None:
        """Prints a step and saves it. Neither a lost terminal nor a full disk raises, since that would stop an undo."""
        text, elapsed_s = self.masked(text), self._now_s() - self._started_s
        self.record.steps.append(Step(round(elapsed_s, 1), text))
        with suppress(OSError, CommandError):
            self._echo(f"[{elapsed_s:4.0f} s] {text}")
        if self._path:
            with suppress(CommandError):
                save_json(self._path, self.record)

    def close(self) -> None:
        if self.record.error:
            self.record.error = self.masked(self.record.error)
        if self._path:
            save_json(self._path, self.record)
            self._echo(f"The record is in {self._path}")
