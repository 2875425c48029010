"""The full log of a server, which the children write, and the lines of it that are worth showing."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from glm_ray.errors import CommandError

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Serve's format, after the prefix that Ray gives another process's line: level, date, time, component, its id.
_WARNING = re.compile(
    r"\b(?P<level>WARNING|ERROR|CRITICAL) \d{4}-\S+ \S+ (?P<component>\S+) (?P<id>\S+) .*?-- (?P<text>.*)"
)
_ROUTER_NOISE = "Failed to get queue length"  # Serve says this whenever a process is busy for a tenth of a second
_REQUEST = re.compile(r'\(ServeReplica:.* -- (\{"request_id": .*)')
_MAX_BYTES = 64 << 20
_TAIL_LINES = 20
_STDOUT = 1


def default_path(application: str, port: int) -> Path:
    """Each start overwrites the log of the last one on that port, so that logs don't pile up."""
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state_home, "glm-ray", f"{application.replace('/', '-')}-{port}.log")


class LogFile:
    def __init__(self, path: Path) -> None:
        self.path, self._unfinished_line = path, b""
        try:
            if path.exists() and (not path.is_file() or os.path.samestat(path.stat(), os.fstat(_STDOUT))):
                raise CommandError(
                    f"--log-file must be a file of its own, which glm-ray reads back, and {path} is not. "
                    "To print the full log, use --verbose."
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
            self.writer, self._reader = path.open("ab", buffering=0), path.open("rb", buffering=0)
        except OSError as error:
            raise CommandError(f"Can't write the log to {path}: {error.strerror}. Name another --log-file.") from None

    def close(self) -> None:
        self.writer.close()
        self._reader.close()

    def new_lines(self) -> list[str]:
        new = self._start_afresh() if self._reader.tell() > _MAX_BYTES else self._reader.read()
        *lines, self._unfinished_line = (self._unfinished_line + new).split(b"\n")
        return [_COLOUR.sub("", line.decode(errors="replace")) for line in lines]

    def _start_afresh(self) -> bytes:
        """Returns what was unread. The children keep the file open, so it is copied and emptied, and not renamed."""
        with suppress(OSError):  # a full disk is all the more reason to empty it
            shutil.copyfile(self.path, f"{self.path}.1")
        unread = self._reader.read()
        self.writer.truncate(0)
        self._reader.seek(0)
        return unread

    def tail(self) -> str:
        return "\n".join(_COLOUR.sub("", self.path.read_text(errors="replace")).splitlines()[-_TAIL_LINES:])


def request_in(line: str) -> str | None:
    """The JSON with which a request ends, without Serve's prefix. Other lines may quote a caller's header."""
    if match := _REQUEST.match(line):
        with suppress(ValueError):
            json.loads(match[1])
            return match[1]
    return None


def warning_in(line: str, is_serving: bool) -> str | None:
    """The text of a line that an operator should see.

    Serve's controller warns of every replica that takes over 30 s to start, and wraps the cause of a failed start
    in a traceback. So only its errors count, and only while the server runs.
    """
    if not (match := _WARNING.search(line)) or match["text"].startswith(_ROUTER_NOISE):
        return None
    is_controller = match["component"] == "controller" and not match["id"].startswith("build_")  # not our builder
    if is_controller and (match["level"] == "WARNING" or not is_serving):
        return None
    return match["text"]
