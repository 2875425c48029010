"""The `glm-ray` command, in this process or in one of its own."""

import subprocess
import sys

from typer.testing import CliRunner

from glm_ray.cli.main import app

COMMAND = [sys.executable, "-c", "from glm_ray.cli.main import app; app()"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def start(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def read_until(process, text):
    """Its output, up to the line that has `text`."""
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, f"it ended without saying {text!r}:\n{seen}"
        seen += line
    return seen


def finish(process, status):
    """The rest of its output."""
    output = process.stdout.read()
    assert process.wait() == status and "Traceback" not in output, output
    return output
