"""API keys: a change that takes one away must be confirmed, the gates need one, and none is ever shown."""

import pytest
from ray._common.utils import import_attr
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary

from glm_ray.actors import closed
from glm_ray.tools.rollout.planning.access import gate_key
from tests.support.fake_cluster import Behaviour
from tests.support.rollouts import KEY, OTHER_KEY, application, kill, with_keys


@pytest.fixture(autouse=True)
def key_files(tmp_path):
    for name, keys in {"keys": [KEY], "more-keys": [KEY, OTHER_KEY], "other-keys": [OTHER_KEY]}.items():
        (tmp_path / name).write_text("\n".join(keys))
    (tmp_path / "limited-keys").write_text(f"{KEY} #: name=ci max_requests=1\n{OTHER_KEY} #: name=bob")


def test_the_gates_take_the_key_that_is_least_limited(cluster, tmp_path):
    assert gate_key(cluster, application(api_key_file=str(tmp_path / "limited-keys"))) == OTHER_KEY


def test_keys_in_rays_own_errors_are_masked(cluster, roll):
    cluster.serve_run(with_keys(KEY))
    failure = f"Can't set up {KEY}, {OTHER_KEY} and https://user:secret@example.invalid."
    cluster.upcoming = [Behaviour(load_failure=failure)]
    result = roll(with_keys(OTHER_KEY), "--allow-key-removal")
    assert "Can't set up ***, *** and https://***@example.invalid." in result.record["error"]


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
        (
            application(api_key_file="limited-keys"),
            application(api_key_file="more-keys"),
            "a limit of these keys: ci.",
        ),
        (application(api_key_file="/only/on/other/hosts"), application(), "removes api_key_file: /only"),
        (application(require_api_key=True), application(require_api_key=False), "sets require_api_key: false"),
        (application(), application(require_api_key="no"), "sets require_api_key: false"),
    ],
)
def test_removing_keys_or_opening_the_server_must_be_confirmed(replace, roll, cluster, running, written, said):
    refused = replace(running, written)
    assert (refused.status, refused.record["outcome"], cluster.configs_sent) == (1, "refused", 0)
    assert said in refused.output and "add --allow-key-removal. Nothing was changed." in refused.output
    dry = roll(written, "--dry-run")
    assert dry.status == 0 and said in dry.output
    assert roll(written, "--allow-key-removal").status == 0


@pytest.mark.parametrize(("answer", "outcome"), [(True, "succeeded"), (False, "refused")])
def test_at_a_terminal_the_operator_decides(replace, answer, outcome):
    assert replace(with_keys(KEY), application(), answer=answer).record["outcome"] == outcome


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
def test_a_change_that_keeps_every_key_asks_nothing(replace, running, written):
    result = replace(running, written)
    assert result.status == 0 and "ACCESS" not in result.output


@pytest.mark.parametrize("options", [[], ["--dry-run"], ["--stop-first"]])
@pytest.mark.parametrize(("own", "said"), [("", "this command has none"), (OTHER_KEY, "is not among them")])
def test_a_command_with_no_key_for_the_gates_is_refused_beforehand(replace, cluster, monkeypatch, options, own, said):
    monkeypatch.setenv("GLM_RAY_API_KEY", own)
    cluster.node_keys = KEY
    result = replace(application(), application(require_api_key=True), *options)
    assert (result.status, result.record["outcome"], cluster.configs_sent) == (1, "refused", 0)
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
def test_the_gates_get_a_key_that_the_candidate_accepts(replace, cluster, monkeypatch, written, node_keys, own, key):
    monkeypatch.setenv("GLM_RAY_API_KEY", own)
    cluster.node_keys = node_keys
    assert replace(written, written).status == 0 and cluster.apps["glm"].api_keys_seen == {key}


def test_the_keys_of_ray_start_are_lost_only_if_the_config_overrides_them(replace, cluster, monkeypatch):
    cluster.node_keys = f"{KEY},third secret"
    refused = replace(application(), with_keys(OTHER_KEY))
    assert refused.status == 1 and "removes 2 of the API keys in GLM_RAY_API_KEY. They are in the" in refused.output
    cluster.node_keys = KEY
    assert replace(application(), with_keys(OTHER_KEY, KEY)).status == 0
    monkeypatch.setenv("GLM_RAY_API_KEY", KEY)
    assert replace(with_keys(KEY), application()).status == 0


@pytest.mark.parametrize(("host", "status"), [("0.0.0.0", 1), ("127.0.0.1", 0)])
def test_before_serve_runs_the_files_own_host_decides_whether_a_key_is_needed(roll, host, status):
    result = roll(application(), "--dry-run", http_options={"host": host})
    assert result.status == status and ("beyond loopback, but there is no API key" in result.output) == bool(status)


@pytest.mark.parametrize(
    "running",
    [application(api_key_file="keys", require_api_key=False), with_keys(KEY), application(on_the_ingress(KEY))],
)
def test_a_rollout_that_was_killed_in_its_gap_leaves_word_of_who_had_access(replace, roll, cluster, running):
    replace(running, running, "--stop-first", when={"Deploying": kill})
    left = cluster.configs()["glm-closed"]
    built = call_user_app_builder_with_args_if_necessary(import_attr(left["import_path"]), left.get("args", {}))
    assert built is closed.application
    refused = roll(application())
    assert refused.status == 1 and "removes 1 of the API keys" in refused.output
    assert roll(running).record["method"] == "first"
