"""Runs `glm-ray rollout` in this process, on a FakeCluster."""

import json
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import yaml

from glm_ray.tools.rollout import rollout
from tests.support.commands import invoke

OLD, NEW = "a" * 40, "b" * 40
KEY, OTHER_KEY = "sk-first-secret", "sk-second-secret"


def application(*deployments, variables=None, **args):
    config = {"name": "glm", "import_path": "glm_ray.app:build", "args": {"model": "some/model"} | args}
    if variables:
        config["runtime_env"] = {"env_vars": variables}
    return config | {"deployments": list(deployments)}


def with_keys(*keys, **args):
    return application(variables={"GLM_RAY_API_KEY": ",".join(keys)}, **args)


def budget(watts):
    return {"name": "Admission", "user_config": {"power_budget_watts": watts}}


class _Killed(BaseException):
    pass


def kill():
    """Ends the command where it is. Nothing that it does catches this, so it leaves Serve as SIGKILL would."""
    raise _Killed


def send(stop_signal=signal.SIGINT):
    """An action that sends the command a signal."""

    def action():
        assert callable(signal.getsignal(stop_signal)), "the rollout has no handler for it"
        signal.raise_signal(stop_signal)

    return action


@dataclass
class Result:
    status: int | None  # None: it was killed
    output: str
    record: dict | None

    @property
    def steps(self):
        return [step["text"] for step in self.record["steps"]]


def roll_out(cluster, config_file, *options, when=None, answer=None, folder=Path()):
    """`when` has actions by a text: each runs once, as soon as the command has printed its text.

    `answer` is the operator's to any question. With None there is no terminal.
    """
    waiting = dict(when or {})

    def run(options, echo, confirm):
        def echo_and_act(line):
            echo(line)
            for text in [text for text in waiting if text in line]:
                waiting.pop(text)()

        confirm = confirm if answer is None else lambda question: answer
        rollout.Rollout(options, echo_and_act, confirm, cluster, cluster.clock).run()

    config_path, record_path = folder / "deploy.yaml", folder / "record.json"
    config_path.write_text(yaml.safe_dump(config_file))
    record_path.unlink(missing_ok=True)
    status, output = None, ""
    with patch.object(rollout, "roll_out", run), suppress(_Killed):
        result = invoke("rollout", config_path, "-o", record_path, *options)
        status, output = result.exit_code, result.output
    assert not waiting, f"it never said {list(waiting)}:\n{output}"
    return Result(status, output, json.loads(record_path.read_text()) if record_path.exists() else None)
