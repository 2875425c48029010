"""What a check says, and how one that runs in a process of its own says it."""

from collections.abc import Callable
from typing import Literal

import msgspec

MARK = "glm-ray-finding "  # starts each line with a finding, since libraries print to the same output

Status = Literal["running", "ok", "skipped", "warning", "FAILED"]


class Finding(msgspec.Struct):
    check: str
    status: Status
    text: str = ""
    advice: str = ""


class Doubt(Exception):
    """What was checked works, but not as it should. The finding is a warning."""


class Skipped(Exception):
    """The check does not apply to this host."""


def _tell(finding: Finding) -> None:
    print(f"\n{MARK}{msgspec.json.encode(finding).decode()}", flush=True)


def run_check(name: str, advice: str, check: Callable[[], str]) -> None:
    """The check is announced before it runs, so that the parent can name it and give its advice if it crashes."""
    _tell(Finding(name, "running", advice=advice))
    try:
        _tell(Finding(name, "ok", check()))
    except Skipped as reason:
        _tell(Finding(name, "skipped", str(reason)))
    except Doubt as doubt:
        _tell(Finding(name, "warning", str(doubt), advice))
    except Exception as error:
        _tell(Finding(name, "FAILED", " ".join(str(error).split())[-600:] or type(error).__name__, advice))
