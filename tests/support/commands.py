"""The `glm-ray` command, in this process or in one of its own."""

import subprocess
import sys

from typer.testing import CliRunner

from glm_ray.cli.main import app

# A shell's background job ignores Ctrl-C, and so would a command that tests in such a job start.
_HEAR_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
COMMAND = [sys.executable, "-c", f"{_HEAR_CTRL_C}; from glm_ray.cli.main import app; app()"]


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
