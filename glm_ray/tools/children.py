"""Runs one of glm-ray's modules in a child process."""

import asyncio
from typing import Any

from glm_ray.errors import CommandError
from glm_ray.ipc.child_process import child_environment, module_command


async def start_module(
    name: str, *arguments: str, variables: dict[str, str] | None = None, **options: Any
) -> asyncio.subprocess.Process:
    """The child gets a session of its own, so that Ctrl-C reaches only this process."""
    environment = child_environment() | (variables or {})
    try:
        return await asyncio.create_subprocess_exec(
            *module_command(name, *arguments), env=environment, start_new_session=True, **options
        )
    except OSError as error:
        raise CommandError(f"Can't start a process for {name}: {error.strerror}.") from None
