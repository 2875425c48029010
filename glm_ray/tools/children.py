"""Runs one of glm-ray's modules in a child process."""

import asyncio
import os
import sys
from typing import Any

from glm_ray.errors import CommandError


async def start_module(
    name: str, *arguments: str, variables: dict[str, str] | None = None, **options: Any
) -> asyncio.subprocess.Process:
    """The child imports from where this process does, not from the current folder. Ctrl-C does not reach it."""
    folders = [*filter(None, [os.environ.get("PYTHONPATH")]), *map(os.path.abspath, sys.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)} | (variables or {})
    try:
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", name, *arguments), env=environment, start_new_session=True, **options
        )
    except OSError as error:
        raise CommandError(f"Can't start a process for {name}: {error.strerror}.") from None
