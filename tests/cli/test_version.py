from importlib.metadata import version

from typer.testing import CliRunner

from glm_ray.cli.main import app


def test_the_command_names_the_installed_release():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"glm-ray {version('glm-ray')}\n")
