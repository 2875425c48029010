"""What a rollout makes of a change, with a stand-in for the cluster. tests/serving carries rollouts out."""

import asyncio
import json
import os
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import yaml
from ray._common.utils import import_attr
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve.schema import ServeApplicationSchema

from glm_ray.actors import closed
from glm_ray.api.http.keys import ApiKeys
from glm_ray.config.hardware import Node
from glm_ray.config.model_files import read_config
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import Settings
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.models.loader import download
from glm_ray.tools.bench.scrape import Scrape
from glm_ray.tools.rollout import change, cluster, neighbours, rollout
from glm_ray.tools.rollout.cluster import Cluster
from glm_ray.tools.rollout.planning import plan
from tests.support.commands import invoke
from tests.support.families import CONFIGS, on_disk

OLD, NEW = "a" * 40, "b" * 40
KEY, OTHER_KEY = "sk-first-secret", "sk-second-secret"
LOGGING = {"log_level": "DEBUG", "additional_log_standard_attrs": ["name", "thread"]}


def application(*deployments, variables=None, **args):
    config = {"name": "glm", "import_path": "glm_ray.app:build", "args": {"model": "some/model"} | args}
    return config | {"deployments": list(deployments)} | ({"runtime_env": {"env_vars": variables}} if variables else {})


def with_keys(*keys, **args):
    return application(variables={"GLM_RAY_API_KEY": ",".join(keys)}, **args)


def budget(watts):
    return {"name": "Admission", "user_config": {"power_budget_watts": watts}}


@pytest.fixture
def roll(tmp_path, monkeypatch):
    """roll(what runs, the file's application, *options, **its top level). OLD runs, and `main` has moved to NEW.

    With None for what runs, Serve is not running. `node_keys` is GLM_RAY_API_KEY as `ray start` had it.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GLM_RAY_API_KEY", raising=False)
    for name, keys in {"keys": [KEY], "more-keys": [KEY, OTHER_KEY], "other-keys": [OTHER_KEY]}.items():
        (tmp_path / name).write_text("\n".join(keys))

    def run(running, written, *options, failure=None, node_keys=None, **top_level):
        details, plans, gate_keys = None, [], []
        if running:
            stored = ServeApplicationSchema.model_validate(running)
            status = SimpleNamespace(status="RUNNING", source="declarative", deployed_app_config=stored)
            details = SimpleNamespace(applications={stored.name: status}, http_options=None)

        async def carry_out(self, made):
            if failure:
                raise CommandError(failure)
            plans.append(made), gate_keys.append(self._key)

        def run_as_builder(_, work, config):
            inherited = {"GLM_RAY_API_KEY": node_keys} if node_keys else {}
            with patch.dict(os.environ, inherited | config.get("runtime_env", {}).get("env_vars", {}), clear=True):
                return work()

        def check_keys(settings, _, host):
            if not running:
                ApiKeys(settings, host)

        for owner, stand_ins in {
            Cluster: {
                "details": lambda _: details,
                "uses_haproxy": lambda _: False,
                "commit_of": lambda *_: OLD,
                "run_as_builder": run_as_builder,
            },
            cluster: {"http_host": lambda: "127.0.0.1"},
            rollout: {"connected": nullcontext, "locked": nullcontext},
            rollout._Rollout: {"_carry_out": carry_out},
            plan: {"check_keys": check_keys, "locate": lambda *_, **__: None, "_check_fit": lambda *_: True},
            plan.ServedModel: {"read": lambda *_: SimpleNamespace(config=None)},
            download: {"resolve": lambda _, revision: {"main": NEW, "v1": OLD, "v2": NEW}.get(revision, revision)},
        }.items():
            for name, stand_in in stand_ins.items():
                monkeypatch.setattr(owner, name, stand_in)
        (tmp_path / "deploy.yaml").write_text(yaml.safe_dump({"applications": [written]} | top_level))
        result = invoke("rollout", "deploy.yaml", "-o", "record.json", *options)
        record = (tmp_path / "record.json").read_text()
        assert "secret" not in result.output + record
        made, key = (plans[0], gate_keys[0]) if plans else (None, None)
        return SimpleNamespace(
            status=result.exit_code, output=result.output, record=json.loads(record), plan=made, key=key
        )

    return run


@pytest.mark.parametrize(
    ("running", "written", "top_level"),
    [
        (application() | {"logging_config": LOGGING}, application(), {"logging_config": LOGGING}),
        (application() | {"logging_config": {}}, application(), {"logging_config": {"log_level": 20}}),
        (application() | {"logging_config": {}}, application() | {"logging_config": {}}, {"logging_config": LOGGING}),
        (application(max_num_seqs="8"), application(max_num_seqs=8, max_model_len="auto", require_api_key="auto"), {}),
        (application({"name": "Decode"}), application() | {"import_path": "glm_ray.app.build", "runtime_env": {}}, {}),
        (application(revision=f"main@{OLD}"), application(), {}),
        (application(revision="v1"), application(revision=OLD), {}),
    ],
)
def test_a_file_that_means_the_same_reloads_nothing(roll, running, written, top_level):
    result = roll(running, written, **top_level)
    assert result.plan.method == "live" and "The config is unchanged" in result.output
    assert result.plan.candidate["args"] == running["args"]


def test_a_neighbour_is_the_same_in_whatever_order_serve_lists_its_log_attributes():
    def identity(attributes):
        config = ServeApplicationSchema.model_validate(application() | {"logging_config": LOGGING})
        config.logging_config.additional_log_standard_attrs = attributes
        status = SimpleNamespace(value="RUNNING")
        details = SimpleNamespace(deployed_app_config=config, deployments={}, status=status, route_prefix="/")
        return asyncio.run(neighbours.identify({"other": details}, []))

    assert identity(["name", "thread"]) == identity(["thread", "name"]) != identity(["name"])


def test_the_difference_is_shown_without_the_values_of_a_runtime_env(roll):
    running = application(budget(900), variables={"HF_TOKEN": "old secret", "ODD_NAME": "a secret"}, max_num_seqs=8)
    written = application({"name": "Decode", "ray_actor_options": {}}, variables={"HF_TOKEN": "new secret"})
    written["runtime_env"]["pip"] = ["https://user:secret@example.invalid/a.whl"]
    result = roll(running, written, logging_config={"log_level": "ERROR"})
    assert {
        "args.max_num_seqs: 8 -> unset",
        f'args.revision: "main@{OLD}" -> "main@{NEW}"',
        "deployments.Admission.user_config.power_budget_watts: 900 -> unset",
        'deployments.Decode.ray_actor_options: unset -> "empty"',
        'logging_config.log_level: unset -> "ERROR"',
        "runtime_env.env_vars.HF_TOKEN: changed",
        "runtime_env.env_vars.ODD_NAME: removed",
        "runtime_env.pip: added",
    } <= {line.strip() for line in result.output.splitlines()}
    assert result.plan.candidate["logging_config"] == {"log_level": "ERROR"}


def test_keys_in_rays_own_errors_are_masked(roll):
    failure = f"Can't set up {KEY}, {OTHER_KEY} and https://user:secret@example.invalid."
    result = roll(with_keys(KEY), with_keys(OTHER_KEY), "--allow-key-removal", failure=failure)
    assert "Can't set up ***, *** and https://***@example.invalid." in result.record["error"]


@pytest.mark.parametrize(
    ("running", "written", "options", "commit"),
    [
        ({}, {}, ["--restart"], f"main@{NEW}"),
        ({"revision": f"v1@{OLD}"}, {"revision": "v2"}, [], f"v2@{NEW}"),
        ({}, {"revision": NEW}, [], NEW),
        ({"revision": "v1"}, {"revision": "v1", "max_num_seqs": 3}, [], f"v1@{OLD}"),
    ],
)
def test_the_candidate_gets_the_commit_that_was_checked_and_a_rollback_the_one_that_ran(
    roll, running, written, options, commit
):
    result = roll(application(**running), application(**written), *options)
    assert result.plan.method == "side by side" and result.plan.candidate["args"]["revision"] == commit
    assert result.plan.previous["args"] == application(**running)["args"]
    assert result.plan.pinned_previous["args"]["revision"].endswith(f"@{OLD}")
    assert result.record["previous"] == result.plan.pinned_previous


def on_the_ingress(key):
    return {"name": "Ingress", "ray_actor_options": {"runtime_env": {"env_vars": {"GLM_RAY_API_KEY": key}}}}


@pytest.mark.parametrize(
    ("running", "written", "said"),
    [
        (with_keys(KEY), application(), "removes 1 of the API keys in GLM_RAY_API_KEY. No key is left"),
        (with_keys(KEY, OTHER_KEY), with_keys(KEY), "removes 1 of the API keys in GLM_RAY_API_KEY.\n"),
        (application(on_the_ingress(KEY)), application(), "ANYONE WHO CAN REACH THE SERVER"),
        (with_keys(KEY), application(on_the_ingress(OTHER_KEY), variables={"GLM_RAY_API_KEY": KEY}), "removes 1 of"),
        (application(api_key_file="more-keys"), application(), "removes 2 of the API keys in /"),
        (application(api_key_file="keys"), application(api_key_file="other-keys"), "removes 1 of"),
        (application(api_key_file="/only/on/other/hosts"), application(), "removes api_key_file: /only"),
        (application(require_api_key=True), application(require_api_key=False), "sets require_api_key: false"),
        (application(), application(require_api_key="no"), "sets require_api_key: false"),
    ],
)
def test_removing_keys_or_opening_the_server_must_be_confirmed(roll, running, written, said):
    refused = roll(running, written)
    assert (refused.status, refused.record["outcome"], refused.plan) == (1, "refused", None)
    assert said in refused.output and "add --allow-key-removal. Nothing was changed." in refused.output
    dry = roll(running, written, "--dry-run")
    assert dry.status == 0 and said in dry.output
    assert roll(running, written, "--allow-key-removal").plan


@pytest.mark.parametrize(("answer", "goes_on"), [(True, True), (False, False)])
def test_at_a_terminal_the_operator_decides(roll, monkeypatch, answer, goes_on):
    roll_out = rollout.roll_out
    monkeypatch.setattr(rollout, "roll_out", lambda options, echo, _: roll_out(options, echo, lambda _: answer))
    assert bool(roll(with_keys(KEY), application()).plan) == goes_on


@pytest.mark.parametrize(
    ("running", "written"),
    [
        (application(), with_keys(KEY)),
        (with_keys(KEY), with_keys(OTHER_KEY, f" {KEY}")),
        (with_keys(KEY), application(api_key_file="keys")),
        (application(api_key_file="keys"), application(api_key_file="more-keys")),
        (application(require_api_key=False), application(require_api_key=False, max_num_seqs=3)),
    ],
)
def test_a_change_that_keeps_every_key_asks_nothing(roll, running, written):
    result = roll(running, written)
    assert result.plan and "ACCESS" not in result.output


@pytest.mark.parametrize("options", [[], ["--dry-run"], ["--stop-first"]])
@pytest.mark.parametrize(("own", "said"), [("", "this command has none"), (OTHER_KEY, "is not among them")])
def test_a_command_with_no_key_for_the_gates_is_refused_beforehand(roll, monkeypatch, options, own, said):
    monkeypatch.setenv("GLM_RAY_API_KEY", own)
    result = roll(application(), application(require_api_key=True), *options, node_keys=KEY)
    assert (result.status, result.record["outcome"], result.plan) == (1, "refused", None)
    assert said in result.output and "set GLM_RAY_API_KEY to one of those keys for this command" in result.output


@pytest.mark.parametrize(
    ("written", "node_keys", "own", "key"),
    [
        (application(), None, "", None),
        (application(), f"{OTHER_KEY}, {KEY}", f"stale,{KEY}\r\n", KEY),
        (with_keys(KEY), OTHER_KEY, OTHER_KEY, KEY),
        (application(api_key_file="keys"), OTHER_KEY, "", KEY),
        (application({"name": "Ingress", "ray_actor_options": {"resources": {"edge": 1}}}), OTHER_KEY, KEY, KEY),
    ],
)
def test_the_gates_get_a_key_that_the_candidate_accepts(roll, monkeypatch, written, node_keys, own, key):
    monkeypatch.setenv("GLM_RAY_API_KEY", own)
    result = roll(written, written, node_keys=node_keys)
    assert result.plan and result.key == key


def test_the_keys_of_ray_start_are_lost_only_if_the_config_overrides_them(roll, monkeypatch):
    refused = roll(application(), with_keys(OTHER_KEY), node_keys=f"{KEY},third secret")
    assert refused.plan is None and "removes 2 of the API keys in GLM_RAY_API_KEY. They are in the" in refused.output
    assert roll(application(), with_keys(OTHER_KEY, KEY), node_keys=KEY).plan
    monkeypatch.setenv("GLM_RAY_API_KEY", KEY)
    assert roll(with_keys(KEY), application(), node_keys=KEY).plan


@pytest.mark.parametrize(("host", "status"), [("0.0.0.0", 1), ("127.0.0.1", 0)])
def test_before_serve_runs_the_files_own_host_decides_whether_a_key_is_needed(roll, host, status):
    result = roll(None, application(), "--dry-run", http_options={"host": host})
    assert result.status == status and ("beyond loopback, but there is no API key" in result.output) == bool(status)


@pytest.mark.parametrize(
    "running",
    [application(api_key_file="keys", require_api_key=False), with_keys(KEY), application(on_the_ingress(KEY))],
)
def test_a_rollout_that_was_killed_in_its_gap_leaves_word_of_who_had_access(roll, running):
    left = roll(running, running, "--stop-first").plan.closed
    built = call_user_app_builder_with_args_if_necessary(import_attr(left["import_path"]), left.get("args", {}))
    assert built is closed.application
    refused = roll(left, application())
    assert refused.plan is None and "removes 1 of the API keys" in refused.output
    assert roll(left, running).plan.method == "first"


def test_where_the_builder_would_wait_for_gpus_a_rollout_does_not_plan_for_the_cpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(on_disk(CONFIGS["glm4_moe"])))
    head = SimpleNamespace(nodes=lambda: {"head": Node(0, 2**40)}, kind=lambda: "managed")
    written = Application("glm", Settings(model="some/model"), application())
    with pytest.raises(DeploymentError, match=r"needs 8 GPUs.*has 0\. A rollout checks"):
        plan._check_fit(head, written, read_config(tmp_path), [], [], print)


def test_two_versions_do_not_each_get_the_power_budget(roll):
    running, written = application(budget(900)), application(budget(900), max_num_seqs=3)
    assert roll(running, written).plan.method == "stop first"
    assert roll(running, written, "--allow-two-budgets").plan.method == "side by side"
    assert roll(running, application(budget(800))).plan.method == "live"


@pytest.mark.parametrize(
    ("options", "moves_until_s", "ends_at_s", "said"),
    [
        ([], 3000, 3001, "Waiting for"),
        ([], 1000, 1601, "no progress"),
        (["--drain-timeout", 50], 3000, 51, "outlasted"),
    ],
)
def test_a_stream_is_waited_for_as_long_as_it_makes_progress(
    roll, monkeypatch, options, moves_until_s, ends_at_s, said
):
    clock, lines, seen = SimpleNamespace(now_s=0), [], []

    async def scrape():
        clock.now_s += 1
        streams, tokens = int(clock.now_s <= 3000), min(clock.now_s, moves_until_s)
        return Scrape(f"glm_ray_requests_in_progress {streams}\nglm_ray_inter_token_seconds_count {tokens}\n")

    @asynccontextmanager
    async def server(*_):
        yield SimpleNamespace(scrape=scrape)

    roll_out = rollout.roll_out
    monkeypatch.setattr(rollout, "roll_out", lambda given, *rest: seen.append(given) or roll_out(given, *rest))
    made = roll(application(), application(max_num_seqs=3), "--url", "http://127.0.0.1:1", *options).plan
    monkeypatch.setattr(change, "Server", server)
    monkeypatch.setattr(change, "POLL_PERIOD_S", 0)
    monkeypatch.setattr(change, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    asyncio.run(change.Change(None, made, seen[0], None, None, lines.append)._drain("glm", "/glm-retiring"))
    assert clock.now_s == ends_at_s and said in lines[-1]
