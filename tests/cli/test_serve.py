"""`glm-ray serve` in this process: its flags, its checks before Ray starts, and its display."""

import io
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from huggingface_hub import constants
from pydantic import Field
from rich.console import Console

from glm_ray.cli import flags, gpus
from glm_ray.cli.main import app
from glm_ray.cli.serve import command, listening, log_file
from glm_ray.cli.serve.events import Activity, LayoutChosen, Ready
from glm_ray.cli.serve.jobs import PrepareJob
from glm_ray.cli.serve.prepare import prepare
from glm_ray.cli.serve.private_ray import private_environment
from glm_ray.cli.serve.progress import ProgressDisplay
from glm_ray.config.settings import AdmissionSettings, Settings
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.memory.sizing import GIB
from glm_ray.power.telemetry import GpuFacts
from tests.support.commands import invoke
from tests.support.hub import REPOSITORY, Hub
from tests.support.server import ROOT, serve_config


@pytest.fixture(autouse=True)
def a_plain_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("GLM_RAY_API_KEY", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.fixture
def parse(monkeypatch):
    """parse(*words) gives the source that the command would serve, with the HTTP options that it would use."""

    def run(*words):
        calls = []
        monkeypatch.setattr(command, "serve", lambda *arguments: calls.append(arguments) or 0)
        result = invoke("serve", *words)
        assert result.exit_code == 0, result.stderr
        [(source, options)] = calls
        source.config["http_options"] = listening.http_options(source, options.http_flags)
        return source

    return run


def settings_of(source):
    return source.applications[0].settings


def test_every_setting_is_a_flag_with_help():
    for name in ("serve", "plan"):
        text = invoke(name, "--help").stdout
        assert all(flags.flag_of(key)[:16] in text for key in Settings.model_fields | AdmissionSettings.model_fields)
    assert all(field.description for field in (Settings.model_fields | AdmissionSettings.model_fields).values())


def test_flags_mean_what_the_keys_of_a_file_do(parse):
    source = parse(
        *("org/model", "--tensor-parallel-size", 2, "--max_model_len=4096", "--max-num-seqs", "auto"),
        *("--revision", "1.10", "--gpu-memory-fraction", ".5", "--power-budget-watts", 900),
    )
    args = {"tensor_parallel_size": 2, "max_model_len": 4096, "revision": "1.10", "gpu_memory_fraction": 0.5}
    assert settings_of(source) == Settings(model="org/model", **args) and not source.leaves_layout_open
    assert source.applications[0].deployments["Admission"]["user_config"] == {"power_budget_watts": 900}
    assert parse("--model", "org/model").leaves_layout_open


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("--no-prefix-cache demo", "prefix_cache", False),
        ("--prefix-cache false demo", "prefix_cache", False),
        ("--peer-all-reduce demo", "peer_all_reduce", True),
        ("demo --require-api-key", "require_api_key", True),
        ("demo --require-api-key=false", "require_api_key", False),
    ],
)
def test_a_switch_may_be_written_either_way(parse, words, key, value):
    assert getattr(settings_of(parse(*words.split())), key) is value


def test_a_setting_of_a_new_kind_needs_no_code(monkeypatch):
    class Later(Settings):
        names: str | list[str] = ""
        prefill: dict[str, int] = Field(default_factory=dict)

    monkeypatch.setattr(flags, "_FIELDS", Later.model_fields)
    given = {"names": "[a, b]", "prefill": "{max_num_seqs: 8}", "revision": "null", "mode": None}
    assert flags.given_values(given) == {"names": ["a", "b"], "prefill": {"max_num_seqs": 8}, "revision": None}


def test_flags_override_a_file(parse):
    source = parse(ROOT / "deploy.yaml", "--mode", "colocated", "--port", 9000, "--max-queue-seconds", 5)
    [application] = source.applications
    assert (application.settings.mode, application.settings.tensor_parallel_size) == ("colocated", 4)
    assert application.deployments.keys() == {"Decode", "Ingress", "Admission"}
    assert application.deployments["Admission"]["user_config"].items() >= {
        ("max_queue_seconds", 5),
        ("max_queued_requests", 4096),
    }
    assert source.config["http_options"] == {"host": "127.0.0.1", "port": 9000}


def test_paths_in_flags_mean_the_same_in_every_process(parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "glm").mkdir()
    settings = settings_of(parse("glm", "--api-key-file", "keys"))
    assert (settings.model, settings.served_model_name) == (str(tmp_path / "glm"), "glm")
    assert settings.api_key_file == str(tmp_path / "keys")
    assert settings_of(parse("~/glm")).model == str(Path.home() / "glm")


def test_it_listens_on_loopback_unless_given_a_key_or_told_otherwise(parse, tmp_path, monkeypatch):
    def host(*words):
        return parse(*words).config["http_options"]["host"]

    assert host("demo") == host("demo", "--no-require-api-key") == "127.0.0.1"
    assert host("demo", "--api-key-file", "keys") == "0.0.0.0" and host("demo", "--host", "::1") == "::1"
    monkeypatch.setenv("GLM_RAY_API_KEY", "hush")
    assert host("demo") == "0.0.0.0"
    assert host("demo", "--host", "127.0.0.1") == host(ROOT / "deploy.yaml") == "127.0.0.1"
    config = serve_config({"model": "demo"}, import_path="glm_ray.app:build")
    config["applications"].append({"name": "unguarded", "import_path": "other:app", "route_prefix": "/other"})
    (tmp_path / "two.yaml").write_text(yaml.safe_dump(config))
    assert host(tmp_path / "two.yaml") == "127.0.0.1"


def test_the_url_and_the_curl_line_are_for_this_host(monkeypatch):
    assert listening.local_url("0.0.0.0", 80) == "http://127.0.0.1:80"
    assert listening.local_url("::", 80, is_tls=True) == "https://[::1]:80"
    ready = Ready("http://127.0.0.1:80", "demo", None)
    assert command.curl_command(ready, needs_key=True).endswith('-H "Authorization: Bearer YOUR_KEY"')
    monkeypatch.setenv("GLM_RAY_API_KEY", "secret")
    assert command.curl_command(ready, needs_key=True).endswith('-H "Authorization: Bearer $GLM_RAY_API_KEY"')


def test_a_log_that_cannot_be_read_back_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path, Path("/dev/stdout"), Path("/dev/null")):
        with pytest.raises(CommandError, match="use --verbose"):
            log_file.LogFile(path)


def test_plan_takes_every_option_of_serve():
    commands = typer.main.get_command(app).commands
    of_serve, of_plan = (
        {flag for option in commands[name].params for flag in option.opts} for name in ("serve", "plan")
    )
    assert "--drain-timeout" in of_serve and of_serve <= of_plan


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("", 1, "Name a model"),
        ("demo --tensor-paralel-size 2", 2, "--tensor-parallel-size"),
        ("demo --tensor-parallel-size 3", 1, "tensor_parallel_size: should be 1, 2, 4 or 8"),
        ("demo --max-queue-seconds soon", 1, "max_queue_seconds"),
        ("demo --model other", 1, "given twice"),
        ("demo --port 70000", 2, "--port"),
        ("demo --route-prefix glm", 1, "route_prefix"),
        ("missing.yaml", 1, "Can't read missing.yaml: No such file"),
        ("demo --require-api-key", 1, "Set GLM_RAY_API_KEY, or give --api-key-file"),
        ("demo --host 0.0.0.0", 1, "beyond loopback, but there is no API key"),
    ],
)
def test_bad_input_is_named_before_anything_starts(monkeypatch, words, status, cause):
    monkeypatch.setattr(listening, "check_port", lambda *_: pytest.fail("it got as far as the port"))
    result = invoke("serve", *words.split())
    assert result.exit_code == status and cause in result.stderr


def test_a_signal_while_the_config_is_read_exits_with_0(monkeypatch):
    monkeypatch.setattr("glm_ray.cli.source.read", lambda *_: signal.raise_signal(signal.SIGINT))
    assert invoke("serve", "demo").exit_code == 0


def test_a_port_that_is_taken_is_named_and_its_owners_log_is_kept():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        log = log_file.default_path("glm-ray", port := listener.getsockname()[1])
        log.parent.mkdir()
        log.write_text("of the running server")
        result = invoke("serve", "demo", "--port", port)
    assert (result.exit_code, log.read_text()) == (1, "of the running server")
    assert result.stderr.startswith(f"Can't listen on 127.0.0.1:{port}: Address already in use. Choose another --port")


@pytest.fixture
def prepared(checkpoint, monkeypatch):
    """prepared(number of GPUs, ...) gives the events of the checks on a host that has them."""

    def run(num_gpus, gpu_gib=80, deployments=None, capability=90, **args):
        facts = [GpuFacts(f"GPU-{index}", int(gpu_gib * GIB), 700, capability) for index in range(num_gpus)]
        monkeypatch.setattr(gpus, "survey_gpus", lambda: facts)
        events, chooses_layout = [], not {"mode", "tensor_parallel_size"} & args.keys()
        args = {"model": str(checkpoint(head_dim=64).folder)} | args
        prepare(PrepareJob(args, deployments or {}, "127.0.0.1", chooses_layout), events.append)
        return events

    return run


@pytest.mark.parametrize(
    ("num_gpus", "size", "mode"),
    [(0, 1, "colocated"), (1, 1, "colocated"), (3, 2, "colocated"), (8, 4, "disaggregated")],
)
def test_the_layout_is_chosen_for_the_host(prepared, num_gpus, size, mode):
    events = prepared(num_gpus)
    assert LayoutChosen({"tensor_parallel_size": size, "mode": mode}) in events
    assert events[-1].is_done and f"fits on {'cuda' if num_gpus else 'cpu'}" in events[-1].text


def test_gpus_that_cuda_would_hide_do_not_count(monkeypatch):
    monkeypatch.setattr(gpus, "survey_gpus", lambda: [GpuFacts(f"GPU-{name}x", GIB, None, 90) for name in "abc"])
    for mask, visible in (("", ""), ("-1", ""), ("2,0", "ca"), ("GPU-b", "b"), ("1,7,0", "b")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert "".join(gpu.id[4] for gpu in gpus.visible()) == visible


@pytest.mark.parametrize(
    ("num_gpus", "args", "cause"),
    [
        (1, {"tensor_parallel_size": 4}, r"needs 8 GPUs.*has 1\. It fits with --tensor-parallel-size 1 --mode coloc"),
        (
            1,
            {"tensor_parallel_size": 1, "mode": "colocated", "deployments": {"Decode": {"num_replicas": 2}}},
            "needs 2 GPUs.*one replica of each pool",
        ),
        (1, {"gpu_gib": 1}, r"The memory plan is .* short.*GPUs on this host: 1\."),
        (1, {"power_limit_ceiling_watts": 600}, "GPU GPU-0 has a power limit of 700 W"),
        (1, {"capability": 86, "kv_cache_dtype": "fp8"}, "kv_cache_dtype: fp8 needs a GPU with FP8"),
        (1, {"capability": 75}, "sm_75, which has no bfloat16"),
        (0, {"device": "cuda"}, "this host shows none"),
        (0, {"max_model_len": 10**6}, "512 positions"),
        (0, {"api_key_file": "/absent/keys"}, "can't read /absent/keys"),
        (0, {"model": "/absent/glm"}, "not a folder"),
    ],
)
def test_what_cannot_serve_is_refused_before_ray_starts(prepared, num_gpus, args, cause):
    with pytest.raises(DeploymentError, match=cause):
        prepared(num_gpus, **args)


def test_advice_is_rewritten_as_flags_and_other_text_is_not():
    advice = "It fits with kv_cache_dtype: fp8, max_model_len: auto; or with gpu_memory_fraction: 0.95."
    assert flags.as_flags(advice) == (
        "It fits with --kv-cache-dtype fp8 --max-model-len auto; or with --gpu-memory-fraction 0.95."
    )
    assert flags.as_flags(other := "Bad setting. page_size: should be 8. model: /x is no folder.") == other


def test_the_weights_are_downloaded_only_once_the_plan_fits(prepared, checkpoint, tmp_path, monkeypatch):
    with Hub() as hub:
        hub.push(checkpoint().folder)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        with pytest.raises(DeploymentError, match="512 positions"):
            prepared(0, model=REPOSITORY, max_model_len=1024)
        assert not list(tmp_path.rglob("*.safetensors"))
        last = prepared(0, model=REPOSITORY)[-1]
    assert (last.subject, last.is_done) == ("Download", True) and list(tmp_path.rglob("*.safetensors"))


def test_a_private_cluster_finds_the_users_token_and_caches_and_turns_off_no_gpu_link(tmp_path, monkeypatch):
    for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "XDG_CACHE_HOME", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    (home / ".cache/huggingface").mkdir(parents=True), scratch.mkdir()
    (home / ".cache/huggingface/token").write_text("hf_made_up")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_HUB_CACHE", "~/models")
    variables = private_environment(scratch)
    code = "import huggingface_hub as hub; print(hub.get_token(), hub.constants.HF_HUB_CACHE)"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True)
    assert found.split() == ["hf_made_up", str(home / "models")] and variables["TRITON_HOME"] == str(home)
    assert {name for name in variables if name.startswith(("NCCL", "UCX"))} == {"NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"}


@pytest.mark.parametrize(
    ("line", "while_starting", "while_serving"),
    [
        ("(Shard pid=1) WARNING 2026-01-01 00:00:00,000 serve 1 -- No NVML.", "No NVML.", "No NVML."),
        ("WARNING 2026-01-01 00:00:00,000 controller build_glm-ray_1 -- On the CPU.", "On the CPU.", "On the CPU."),
        ("WARNING 2026-01-01 00:00:00,000 controller 1 -- It has taken more than 30s.", None, None),
        ("ERROR 2026-01-01 00:00:00,000 controller 1 -- Exception in Replica", None, "Exception in Replica"),
        ("WARNING 2026-01-01 00:00:00,000 proxy 127.0.0.1 -- Failed to get queue length from", None, None),
    ],
)
def test_which_lines_of_the_log_are_shown(line, while_starting, while_serving):
    assert [log_file.warning_in(line, is_serving) for is_serving in (False, True)] == [while_starting, while_serving]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_gets_lines_that_change_and_a_file_gets_few_plain_ones(is_terminal):
    console = Console(file=io.StringIO(), force_terminal=is_terminal, width=100, _environ={"TERM": "xterm"})
    display = ProgressDisplay(console)
    for layer in range(1, 79):
        display.update(Activity("decode-0", f"loading layer {layer} of 78"))
    display.update(Activity("decode-0", "capturing CUDA graphs"))
    display.update(Activity("decode-0", "ready", is_done=True))
    display.finish()
    output = console.file.getvalue()
    if is_terminal:
        last_frame = output.rpartition("\x1b[2K")[2]
        assert "✓" in last_frame and "ready" in last_frame and "loading" not in last_frame
    else:
        assert output == "decode-0: loading layer 1 of 78\ndecode-0: capturing CUDA graphs\ndecode-0: ready (0 s)\n"
