"""What a rollout takes for a change, how it shows one, and which commit it loads."""

import pytest

from tests.support.rollouts import NEW, OLD, application, budget

LOGGING = {"log_level": "DEBUG", "additional_log_standard_attrs": ["name", "thread"]}


@pytest.mark.parametrize(
    ("running", "written", "top_level"),
    [
        (application() | {"logging_config": LOGGING}, application(), {"logging_config": LOGGING}),
        (application() | {"logging_config": {}}, application(), {"logging_config": {"log_level": 20}}),
        (application() | {"logging_config": {}}, application() | {"logging_config": {}}, {"logging_config": LOGGING}),
        (application(max_num_seqs="8"), application(max_num_seqs=8, max_model_len="auto", require_api_key="auto"), {}),
        (application({"name": "Decode"}), application() | {"import_path": "glm_ray.app.build", "runtime_env": {}}, {}),
        (application(), application(prefill=None, decode={}, pipeline_parallel_size=1, accelerator_type="auto"), {}),
        (application(decode={"max_total_tokens": "1K"}), application(decode={"max_total_tokens": 1024}), {}),
        (application(revision=f"main@{OLD}"), application(), {}),
        (application(revision="v1"), application(revision=OLD), {}),
    ],
)
def test_a_file_that_means_the_same_reloads_nothing(replace, cluster, running, written, top_level):
    pids = []
    result = replace(running, written, when={"Neighbours:": lambda: pids.append(cluster.pids())}, **top_level)
    assert (result.status, result.record["method"]) == (0, "live") and "The config is unchanged" in result.output
    assert pids == [cluster.pids()] and cluster.configs()["glm"]["args"] == running["args"]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"prefill": {"max_num_seqs": "auto"}}, 'args.prefill.max_num_seqs: unset -> "auto"'),
        ({"decode": {"tensor_parallel_size": 2}}, "args.decode.tensor_parallel_size: unset -> 2"),
        ({"pipeline_parallel_size": 2}, "args.pipeline_parallel_size: 1 -> 2"),
    ],
)
def test_a_change_of_one_pool_or_of_the_stages_loads_anew(replace, change, line):
    result = replace(application(max_num_seqs=8), application(max_num_seqs=8, **change))
    assert (result.status, result.record["method"]) == (0, "side by side") and line in result.output


def test_the_difference_is_shown_without_the_values_of_a_runtime_env(replace, cluster):
    running = application(budget(900), variables={"HF_TOKEN": "old secret", "ODD_NAME": "a secret"}, max_num_seqs=8)
    written = application({"name": "Decode", "ray_actor_options": {}}, variables={"HF_TOKEN": "new secret"})
    written["runtime_env"]["pip"] = ["https://user:secret@example.invalid/a.whl"]
    result = replace(running, written, logging_config={"log_level": "ERROR"})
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
    assert cluster.configs()["glm-rollout"]["logging_config"] == {"log_level": "ERROR"}
    assert result.record["candidate"]["runtime_env"] == {"env_vars": ["HF_TOKEN"], "pip": "not recorded"}


@pytest.mark.parametrize(
    ("running", "written", "options", "commit"),
    [
        ({}, {}, ["--restart"], f"main@{NEW}"),
        ({"revision": f"v1@{OLD}"}, {"revision": "v2"}, [], f"v2@{NEW}"),
        ({}, {"revision": NEW}, [], NEW),
        ({"revision": "v1"}, {"revision": "v1", "max_num_seqs": 3}, [], f"v1@{OLD}"),
    ],
)
def test_the_candidate_gets_the_commit_that_was_checked_and_the_record_the_one_that_ran(
    replace, cluster, running, written, options, commit
):
    def push():
        cluster.refs = dict.fromkeys(cluster.refs, "c" * 40)

    record = replace(application(**running), application(**written), *options, when={"Deploying": push}).record
    assert record["method"] == "side by side" and record["candidate"]["args"]["revision"] == commit
    assert cluster.commit_of("glm-rollout") == commit[-40:]
    assert record["previous"]["args"]["revision"].endswith(f"@{OLD}")
