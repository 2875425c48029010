"""What earlier releases wrote or accepted still works. Never edit a file in stored/: a new version adds one.

The bench file, the rollout record and deploy-5369743.yaml are release 5369743's own. settings-5369743.json is what that
release's code read from the two configs, and options-5369743.json lists its commands with their options.
"""

import json
from pathlib import Path

import msgspec
import pytest
import typer.main
from ray._common.utils import import_attr

from glm_ray.api.http.keys import ApiKeys
from glm_ray.cli.main import app
from glm_ray.config import serve_config
from glm_ray.config.settings import AdmissionSettings
from glm_ray.tools.bench.results import read_results
from glm_ray.tools.rollout.record import Record
from tests.support.commands import invoke

STORED = Path(__file__).parent / "stored"


def stored_json(name):
    return json.loads((STORED / name).read_text())


def load_application(path):
    """With every check that `plan` and `rollout` make of a config."""
    [application] = serve_config.applications(serve_config.load(path), path)
    return application


def test_benchmark_results_open_whole():
    assert msgspec.to_builtins(read_results(STORED / "bench-v1.json")) == stored_json("bench-v1.json")


def test_benchmark_results_can_be_compared():
    result = invoke("bench", "compare", STORED / "bench-v1.json", STORED / "bench-v1.json")
    figures = [figure for cell in stored_json("bench-v1.json")["cells"] for figure in cell["figures"]]
    assert result.exit_code == 0 and result.stdout.count("within the spread") == len(figures) == 8


def test_a_rollout_record_has_the_fields_that_are_written_today():
    record = msgspec.json.decode((STORED / "rollout-v1.json").read_bytes(), type=Record)
    assert msgspec.to_builtins(record) == stored_json("rollout-v1.json")


def test_the_previous_config_in_a_rollout_record_can_be_deployed_again(tmp_path):
    previous = stored_json("rollout-v1.json")["previous"]
    (path := tmp_path / "restore.yaml").write_text(json.dumps({"applications": [previous]}))
    assert load_application(path).settings.model_dump(include=set(previous["args"])) == previous["args"]


@pytest.mark.parametrize("name", ["deploy-5369743.yaml", "every-key-5369743.yaml"])
def test_a_config_passes_the_checks_and_gives_the_same_values(name):
    application, then = load_application(STORED / name), stored_json("settings-5369743.json")[name]
    if "require_api_key" not in application.config["args"]:
        then["args"]["require_api_key"] = "auto"  # a default that has changed; see the test below
    if "peer_all_reduce" not in application.config["args"]:
        then["args"]["peer_all_reduce"] = True  # the other; both have an upgrade step in CHANGELOG.md
    assert application.settings.model_dump(include=set(then["args"])) == then["args"]
    admission = AdmissionSettings.parse(application.deployments["Admission"]["user_config"])
    assert admission.model_dump(include=set(then["user_config"])) == then["user_config"]


def test_the_old_deploy_yaml_still_needs_no_api_key(monkeypatch):
    monkeypatch.delenv("GLM_RAY_API_KEY", raising=False)
    path = STORED / "deploy-5369743.yaml"
    assert not ApiKeys(load_application(path).settings, serve_config.load(path)["http_options"]["host"]).are_set


def test_the_functions_that_a_config_names_exist():
    application = load_application(STORED / "every-key-5369743.yaml")
    policy = application.deployments["Decode"]["autoscaling_config"]["policy"]["policy_function"]
    assert callable(import_attr(application.config["import_path"])) and callable(import_attr(policy))


@pytest.mark.parametrize(("name", "options"), stored_json("options-5369743.json").items())
def test_a_command_keeps_its_options(name, options):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    assert set(options) <= {option for parameter in command.params for option in parameter.opts}
