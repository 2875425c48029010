"""How glm-ray starts one of its own modules as a child process."""

import os
import sys


def module_command(module: str, *arguments: str) -> list[str]:
    """`-P` keeps the current folder off the child's path, where a file of the user's could shadow a library."""
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment() -> dict[str, str]:
    """This process's environment, in which a child imports from the same folders as this process does."""
    folders = [*filter(None, [os.environ.get("PYTHONPATH")]), *map(os.path.abspath, sys.path)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
