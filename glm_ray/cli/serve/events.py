"""What a child tells the command, as lines of JSON, and the child's end of that pipe."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from glm_ray.errors import CommandError, DeploymentError

_Job = TypeVar("_Job")


class _Event(msgspec.Struct, tag=True):
    pass


class Activity(_Event):
    """One line of the progress display. A later event with the same subject replaces it."""

    subject: str
    text: str
    is_done: bool = False


class Notice(_Event):
    text: str


class LayoutChosen(_Event):
    args: dict[str, Any]


class TakingRequests(_Event):
    """From now on a signal calls for a drain, though some replicas may still be loading."""


class Ready(_Event):
    url: str  # of the application, without /v1
    model: str | None  # None if the config has no application that serves one
    rollout_command: str | None


class Failed(_Event):
    cause: str


class Finished(_Event):
    """The child's work is done, and its processes may be killed."""


Event = Activity | Notice | LayoutChosen | TakingRequests | Ready | Failed | Finished
Emit = Callable[[Event], None]


def run_child(work: Callable[[_Job, Emit], None], job_type: type[_Job]) -> None:
    """The job is the first line of stdin, since it may hold keys. Whatever else is printed goes to the log."""
    pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def emit(event: Event) -> None:
        with suppress(BrokenPipeError):  # the command was killed, and the work must still wind down
            os.write(pipe, msgspec.json.encode(event) + b"\n")

    try:
        work(msgspec.json.decode(sys.stdin.buffer.readline(), type=job_type), emit)
    except (CommandError, DeploymentError) as error:
        emit(Failed(str(error)))
    else:
        emit(Finished())
