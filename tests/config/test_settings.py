import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.serve.schema import ServeDeploySchema

from glm_ray.api.http.key_survey import NodeKeys, require_keys_if_found
from glm_ray.config import hardware, serve_config
from glm_ray.config.hardware import Node
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import AdmissionSettings, Settings, autoscaling_warnings
from glm_ray.errors import DeploymentError
from tests.support.server import ROOT


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("max_model_length", 5), ("tensor_parallel_size", 3), ("mode", "both"), ("max_num_seqs", 0)],
        *[("max_total_tokens", "lots"), ("max_model_len", True), ("page_size", 256), ("gpu_memory_fraction", 92)],
        *[("speculative_tokens", 8), ("speculative_tokens", -1), ("dtype", "float16"), ("require_api_key", "key")],
    ],
)
def test_a_bad_setting_is_named_on_one_line(key, value):
    with pytest.raises(DeploymentError, match=rf"^Bad setting\. {key}: .*\.$"):
        Settings.parse({"model": "m", key: value})


def test_quoted_numbers_are_numbers():
    settings = Settings.parse({"model": "m", "tensor_parallel_size": "2", "max_model_len": "4096"})
    assert (settings.tensor_parallel_size, settings.max_model_len) == (2, 4096)


@pytest.mark.parametrize("key", ["power_budget_watts", "gpu_power_budget_watts", "max_gpu_temperature_c"])
def test_a_bound_is_a_number_above_zero_or_null(key):
    assert [getattr(AdmissionSettings.parse({key: value}), key) for value in (None, 500, "80.5")] == [None, 500, 80.5]
    for value in (0, -1, True, "500W", float("nan"), float("inf")):
        with pytest.raises(DeploymentError, match=f"Bad setting. {key}: "):
            AdmissionSettings.parse({key: value})


SHIPPED = sorted((ROOT / "configs").glob("*.yaml"))
assert SHIPPED


@pytest.mark.parametrize("path", [ROOT / "deploy.yaml", *SHIPPED], ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    serve_config.check(serve_config.load(path))
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).applications
    deployments = {deployment.name: deployment for deployment in application.deployments}
    roles = Settings.parse(application.args).roles
    assert set(deployments) == {"Ingress", "Admission", *map(str.capitalize, roles)}
    AdmissionSettings.parse(deployments["Admission"].user_config)
    if serve_config.load(path)["http_options"]["host"] != "127.0.0.1":
        assert application.args["require_api_key"] is True


RAY_SERVICES = sorted((ROOT / "configs/kuberay").glob("*.yaml"))


@pytest.mark.parametrize("path", RAY_SERVICES, ids=lambda path: path.name)
def test_a_rayservice_asks_for_the_gpus_that_its_application_needs(path):
    spec = yaml.safe_load(path.read_text())["spec"]
    [application] = serve_config.applications(yaml.safe_load(spec["serveConfigV2"]), path)
    nodes = []
    for group in spec["rayClusterConfig"]["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        gpus = int(pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
        product = pod.get("nodeSelector", {}).get("nvidia.com/gpu.product", "").replace("-", " ")
        kind = NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(product)
        nodes += [Node(gpus, 0, frozenset([kind] if kind else []))] * group["replicas"]
    replicas = hardware.wanted_replicas(application.settings, application.deployments)
    assert hardware.gpu_shortage(application.settings, nodes, replicas) is None
    assert hardware.total_gpus(application.settings, replicas) == sum(node.gpus for node in nodes)


def requirement(name):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    return next(requirement.specifier for requirement in listed if requirement.name == name)


@pytest.mark.parametrize("name", ["ray", "nixl"])
def test_a_library_whose_internals_we_use_stays_at_the_tested_minor_version(name):
    tested = Version(version(name))
    assert tested in requirement(name) and f"{tested.major}.{tested.minor + 1}" not in requirement(name)


@pytest.mark.parametrize("path", RAY_SERVICES, ids=lambda path: path.name)
def test_a_rayservice_has_what_kuberay_and_ray_need_to_start(path):
    spec = yaml.safe_load(path.read_text())["spec"]
    cluster = spec["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"} and cluster["rayVersion"] in requirement("ray")
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        [container] = group["template"]["spec"]["containers"]
        assert "GLM_RAY_API_KEY" in [variable["name"] for variable in container["env"]]
        assert container["imagePullPolicy"] == "IfNotPresent"


def controller_variables(config):
    return config["controller_options"]["runtime_env"]["env_vars"]


def test_whatever_we_ship_has_a_dead_proxy_noticed_in_seconds_and_a_busy_one_no_sooner_than_serve_would():
    configs = [yaml.safe_load(path.read_text()) for path in (ROOT / "deploy.yaml", *(ROOT / "configs").rglob("*.yaml"))]
    configs = [yaml.safe_load(config["spec"]["serveConfigV2"]) if "spec" in config else config for config in configs]
    image = dict(re.findall(r"(RAY_SERVE\w+)=(\S+)", (ROOT / "configs/Dockerfile").read_text()))
    for variables in (image, *map(controller_variables, configs)):
        assert variables.items() >= serve_config.PROXY_HEALTH_CHECKS.items()
    period_s, timeout_s = map(float, serve_config.PROXY_HEALTH_CHECKS.values())
    assert 3 * period_s <= 5 and 3 * timeout_s + 2 * period_s >= 50


def test_any_config_gets_the_proxy_checks_unless_it_has_its_own(tmp_path):
    def loaded(options):
        (path := tmp_path / "a.yaml").write_text(f"{options}\napplications: [{{import_path: 'glm_ray.app:build'}}]")
        serve_config.check(config := serve_config.load(path))
        return controller_variables(config)

    assert loaded("") == loaded("controller_options:") == serve_config.PROXY_HEALTH_CHECKS
    own = {"RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "7", "OTHER": "x"}
    assert loaded(f"controller_options: {{runtime_env: {{env_vars: {own}}}}}") == serve_config.PROXY_HEALTH_CHECKS | own
    with pytest.raises(DeploymentError, match="controller_options"):
        loaded("controller_options: 5")


def read(tmp_path, old="", new="", **options):
    (path := tmp_path / "deploy.yaml").write_text((ROOT / "deploy.yaml").read_text().replace(old, new), **options)
    return serve_config.applications(serve_config.load(path), path)[0]


def test_a_config_as_people_save_it(tmp_path):
    plain = read(tmp_path)
    assert read(tmp_path, encoding="utf-8-sig", newline="\r\n") == read(tmp_path, encoding="utf-16") == plain
    assert read(tmp_path, "num_replicas: 1", 'num_replicas: "1"') == plain
    assert read(tmp_path, "size: 4", 'size: "4"').settings == plain.settings
    settings = read(tmp_path, "model: demo", "model: ~/glm").settings
    assert (settings.model, settings.served_model_name) == (str(Path.home() / "glm"), "~/glm")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        *[
            ("tensor_parallel_size", "tensor-parallel-size"),
            ("max_queue_seconds", "max_queue_secs"),
            ("model", "modle"),
        ],
        *[("num_replicas", "replicas"), ("http_options", "http_option"), ("port", "Port"), ("args", "arg")],
    ],
)
def test_a_misspelt_key_gets_the_nearest_right_one(tmp_path, right, wrong):
    with pytest.raises(DeploymentError, match=rf"^.*{wrong}: unknown key \(the nearest is {right}\).*\Z"):
        read(tmp_path, f"{right}:", f"{wrong}:")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("    args:", "    runtime_env: {env_vars: {A: 1}}\n    args:", "put the value of A in quotes"),
        ("    args:", "    runtime_env: {env_var: {}}\n    args:", "the nearest is env_vars"),
        ("Decode, num_replicas: 1", "Decode, autoscaling_config: {min_replicas: one}", "min_replicas: .*integer"),
    ],
)
def test_what_serve_would_only_find_later_is_refused(tmp_path, old, new, cause):
    with pytest.raises(DeploymentError, match=cause):
        read(tmp_path, old, new)


def test_every_setting_is_documented():
    documented = set(re.findall(r"^\| `(\w+)`", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE))
    assert documented >= set(Settings.model_fields) | set(AdmissionSettings.model_fields)


def test_loopback_settings_stay_out_of_real_deployments():
    paths = [path for folder in ("glm_ray", "actors", "configs") for path in (ROOT / folder).rglob("*.[py]*")]
    texts = {path: path.read_text() for path in paths if path.suffix in (".py", ".yaml")}
    assert len(texts) > 40
    setting = r"(SOCKET_IFNAME|UCX_NET_DEVICES|WINDOWS_OR_OSX_CLUSTER)(?!,? o[rn] )"  # the doctor's advice names them
    assert {str(path.relative_to(ROOT)) for path, text in texts.items() if re.search(setting, text)} == {
        "glm_ray/kv_transfer/nixl_transport.py",  # which gives UCX the node's own interface
        "glm_ray/replica/process_executor.py",  # whose ranks are children of one process
        "glm_ray/cli/serve/private_ray.py",
        "glm_ray/cli/serve/driver.py",  # which prints how to join the private cluster
        "glm_ray/tools/doctor/cluster/ends.py",  # which gives NCCL the node's own interface
        "glm_ray/tools/doctor/cluster/gpu_links.py",  # whose advice names them
    }


@pytest.fixture
def resolve(checkpoint):
    config = read_config(checkpoint().folder)

    def run(gpus, replicas=2, memory_in_models=100, cluster="local", **settings):
        nodes = [Node(count, int(memory_in_models * config.weight_bytes(4))) for count in gpus]
        settings = Settings(**{"model": "m"} | settings)
        resolved = hardware.resolve(settings, config, nodes, replicas, run.notes.append, cluster)
        return resolved.device, resolved.dtype

    run.notes = []
    return run


@pytest.mark.parametrize(
    ("family", "tower", "text_only", "is_told"),
    [
        ("glm5_next", None, False, True),
        ("glm5_next", None, True, False),
        ("glm5_next", True, False, False),
        ("glm_moe_dsa", None, False, False),
    ],
)
def test_the_operator_is_told_why_a_vision_model_will_refuse_images(checkpoint, family, tower, text_only, is_told):
    config, notes = read_config(checkpoint(None, family, tower=tower).folder), []
    hardware.resolve(Settings(model="m", language_model_only=text_only), config, [Node(8, 2**40)], 1, notes.append)
    assert notes == [f"This model will refuse images, because {config.no_vision_reason}."] * is_told


def test_auto_follows_the_cluster(resolve):
    assert resolve([0]) == resolve([8], device="cpu") == ("cpu", "float32")
    assert resolve([8]) == resolve([4, 0, 4]) == resolve([1], shards_per_gpu=8) == ("cuda", "bfloat16")
    assert resolve([0], memory_in_models=2) == ("cpu", "bfloat16")
    assert resolve.notes == []


@pytest.mark.parametrize(
    ("gpus", "settings", "cause"),
    [
        ([2], {}, "needs 8 GPUs.*has 2"),
        ([8], {"replicas": 3}, "needs 12 GPUs.*has 8"),
        ([2], {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}, "needs 4 GPUs.*lower.* pipeline_parallel_size"),
        ([6, 3], {}, r"one host.*6 \+ 3"),
        ([0], {"device": "cuda", "model": "demo"}, "needs 8 GPUs.*has 0"),
        ([8], {"dtype": "float32"}, "device: cpu"),
        ([0], {"memory_in_models": 1}, "does not fit on the CPU"),
        ([0], {"max_model_len": 513}, "512 positions"),
        ([0], {"max_model_len": 100, "max_total_tokens": 64}, "max_total_tokens"),
    ],
)
def test_what_cannot_run_fails_with_the_reason(resolve, gpus, settings, cause):
    with pytest.raises(DeploymentError, match=cause):
        resolve(gpus, **settings)


def test_speculation_without_a_draft_layer_is_refused_before_anything_loads(checkpoint):
    config = read_config(checkpoint(num_nextn_predict_layers=0).folder)
    with pytest.raises(DeploymentError, match=r"no MTP layer.*Set speculative_tokens: 0, or speculative_method: ngram"):
        hardware.resolve(Settings(model="m", speculative_tokens=2), config, [Node(8, 2**40)], 2, print)


def test_with_too_few_gpus_only_the_demo_takes_the_cpu_and_says_so(resolve):
    assert resolve([2], model="demo") == ("cpu", "float32")
    assert "needs 8 GPUs" in resolve.notes[0] and "CPU instead" in resolve.notes[0]


@pytest.mark.parametrize(
    ("cluster", "gpus", "settings"),
    [
        ("managed", [0], {}),
        ("managed", [0], {"device": "cuda"}),
        ("managed", [0, 4], {}),
        ("manual", [0], {"device": "cuda", "model": "demo"}),
        ("manual", [0], {"memory_in_models": 1}),
        ("manual", [4], {}),
    ],
)
def test_where_workers_may_come_it_waits_for_their_gpus(resolve, cluster, gpus, settings):
    assert resolve(gpus, cluster=cluster, **settings) == ("cuda", "bfloat16")
    [note] = resolve.notes
    assert re.match(rf"Waiting for GPU workers.*needs 8 GPUs.*has {sum(gpus)}\. If no more will come", note)


@pytest.mark.parametrize(("cluster", "model"), [("manual", "m"), ("managed", "demo")])
def test_where_workers_may_come_the_cpu_is_never_taken_silently(resolve, cluster, model):
    assert resolve([0], cluster=cluster, model=model) == ("cpu", "float32")
    [note] = resolve.notes
    assert "on the CPU instead" in note and "set device: cuda" in note


def test_a_revision_that_yaml_read_as_a_number_is_refused():
    with pytest.raises(DeploymentError, match="revision: should be in quotes"):
        Settings.parse(yaml.safe_load("{model: m, revision: 1.10}"))


def test_a_broken_line_is_named_and_not_quoted(tmp_path):
    (path := tmp_path / "deploy.yaml").write_text('applications:\n  - env_vars: {GLM_RAY_API_KEY: "hush" x}\n')
    with pytest.raises(DeploymentError, match="at line 2") as caught:
        serve_config.load(path)
    assert "hush" not in str(caught.value)


def test_a_pool_that_scales_without_our_policy_gets_a_warning():
    bounds = {"min_replicas": 1, "max_replicas": 2}
    ours = bounds | {"policy": {"policy_function": "glm_ray.app:follow_demand"}}
    [warning] = autoscaling_warnings(
        {"Prefill": {"autoscaling_config": ours}, "Decode": {"autoscaling_config": bounds}}
    )
    assert "no load on Decode" in warning


def test_keys_on_one_node_are_required_of_all(monkeypatch):
    monkeypatch.delenv("GLM_RAY_API_KEY", raising=False)
    settings, head, worker = Settings(model="m"), NodeKeys("head", True), NodeKeys("worker", False)
    assert require_keys_if_found(settings, [worker]).require_api_key == "auto"
    assert require_keys_if_found(settings, [head]).require_api_key is True
    with pytest.raises(DeploymentError, match="is set for head, but there is no API key on worker"):
        require_keys_if_found(settings, [head, worker])


@pytest.mark.parametrize(
    ("values", "drafts"),
    [
        ({}, 0),
        ({"speculative_method": "mtp"}, 3),
        ({"speculative_method": "ngram"}, 7),
        ({"speculative_method": "auto", "speculative_tokens": 2}, 2),
        ({"speculative_method": "ngram", "speculative_tokens": 0}, 0),
    ],
)
def test_naming_a_speculative_method_turns_it_on(values, drafts):
    settings = Settings.parse({"model": "m"} | values)
    assert settings.speculative_tokens == drafts and Settings.parse(settings.model_dump()) == settings
