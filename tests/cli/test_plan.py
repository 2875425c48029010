import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.slices import SLICES
from glm_ray.cli import gpus
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from tests.models.test_published_totals import FLASH, GLM_46, GLM_53, INT4_47_FLASH, MIXED_FLASH, NVFP4_52
from tests.support.commands import invoke
from tests.support.families import full_unless
from tests.support.server import ROOT, serve_config


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """plan(model's config, *options, **args), in a folder that has only config.json."""
    monkeypatch.setattr(gpus, "survey_gpus", lambda: [])

    def run(values, *options, deployments=(), **args):
        (tmp_path / "config.json").write_text(json.dumps(values))
        config = serve_config(args | {"model": str(tmp_path)}, deployments, "glm_ray.app:build")
        (tmp_path / "deploy.yaml").write_text(yaml.safe_dump(config))
        return invoke("plan", tmp_path / "deploy.yaml", *options)

    return run


def figures(result, name):
    cells = re.search(rf"^\s+{name}\s+([\d., -]+)$", result.stdout, re.MULTILINE)[1]
    return [float(cell.replace(",", "")) for cell in cells.split()]


def test_the_items_add_up_to_the_gpu_and_a_smaller_chunk_leaves_more_kv(plan):
    result = plan(FLASH, "--gpu-memory", "141GiB", context_parallel_size=2)
    assert result.exit_code == 0 and "It fits." in result.stdout
    names = ["weights", "KV pool", "recurrent state", "scratch", "graphs", "communication buffers", "CUDA runtime"]
    items = [figures(result, name) for name in [*names, "headroom"]]
    assert [sum(role) for role in zip(*items, strict=True)] == pytest.approx([141, 141], abs=0.01)
    assert all(min(item) > 0 for item in items) and figures(result, "headroom")[0] >= 0.08 * 141
    assert figures(result, "weights")[0] * 2**30 == pytest.approx(80.3e9, rel=0.005)
    assert (
        figures(result, "256")[0]
        > figures(result, "4,096")[0]
        > figures(result, "16,384")[0]
        == figures(result, "max_total_tokens")[0]
    )


def test_a_model_with_flags_has_the_plan_of_its_file_and_json_has_the_tables_figures(plan, tmp_path):
    tables = plan(GLM_46, "--gpu", "H200", kv_cache_dtype="fp8")
    result = invoke("plan", tmp_path, "--gpu", "H200", "--kv-cache-dtype", "fp8", "--port", 8000, "--json")
    pools = json.loads(result.stdout)["pools"]
    assert result.exit_code == 0 and list(pools) == ["prefill", "decode"]
    assert [pool["kv_tokens"] for pool in pools.values()] == figures(tables, "max_total_tokens")
    assert [round(pool["weights_bytes"] / 2**30, 3) for pool in pools.values()] == figures(tables, "weights")


def test_for_this_host_a_model_gets_the_layout_that_serve_would_choose(plan, checkpoint):
    record = json.loads(invoke("plan", checkpoint().folder, "--json").stdout)
    assert (record["device"], record["tensor_parallel_size"], list(record["pools"])) == ("cpu", 1, ["decode"])


def test_no_layout_is_chosen_that_the_context_parallel_size_does_not_divide(plan, checkpoint):
    folder = checkpoint(None, "glm4_moe_lite").folder
    record = json.loads(invoke("plan", folder, "--context-parallel-size", 2, "--json").stdout)
    assert (record["tensor_parallel_size"], record["context_parallel_size"]) == (4, 2)


def test_json_of_what_does_not_fit_comes_with_flags_that_do(plan, checkpoint):
    result = invoke("plan", checkpoint(head_dim=64).folder, "--gpu", "H100", "--gpu-memory-fraction", 0.01, "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["fits"] is False
    assert "It fits with --gpu-memory-fraction 0.0" in result.stderr


def test_what_does_not_fit_fails_and_names_what_does(plan):
    result = plan(GLM_46, "--gpu", "NVIDIA h100")
    assert result.exit_code == 1 and result.stderr.endswith("It fits with tensor_parallel_size: 8.\n")
    assert figures(result, "headroom")[0] < 0


def test_every_architecture_has_a_gpu_to_plan_for():
    assert {kind.capability for kind in gpus.GPU_KINDS.values()} == set(ARCHITECTURES)


def test_an_a100_holds_fewer_tokens_of_dsa_and_is_not_advised_to_take_an_fp8_cache(plan):
    values, layout = SLICES["glm-5.2-rank"], {"tensor_parallel_size": 1, "mode": "colocated"}
    values = values | {"num_hidden_layers": 4}
    a100, h100 = (plan(values, "--gpu", gpu, **layout, max_total_tokens=20_000_000) for gpu in ("A100", "H100"))
    assert figures(a100, "weights") == figures(h100, "weights") and figures(a100, "KV pool") > figures(h100, "KV pool")
    assert "kv_cache_dtype: fp8" in h100.stderr and "It fits with" in a100.stderr and "fp8" not in a100.stderr


SHIPPED = {
    "glm-4.6-fp8-colocated": (GLM_46, "H200"),
    "glm-4.6-fp8-disaggregated": (GLM_46, "H200"),
    "glm-4.6-fp8-haproxy": (GLM_46, "H200"),
    "glm-4.7-flash": (SLICES["glm-4.7-flash"], "H100"),
    "glm-4.7-flash-int4-24gb": (INT4_47_FLASH, "RTX-4090"),
    "glm-5.2-fp8-2x8-h100": (GLM_53, "H100"),
    "glm-5.2-fp8-tp4": (GLM_53, "B300"),
    "glm-5.2-fp8-tp8-h200": (GLM_53, "H200"),
    "glm-5.2-nvfp4-tp4-h200": (NVFP4_52, "H200"),
    "glm-5.2-nvfp4-tp8-h100": (NVFP4_52, "H100"),
    "glm-5.3-flash-autoscaling": (FLASH, "H200"),
    "glm-5.3-flash-nvfp4-tp2-96gb": (MIXED_FLASH, "RTX-PRO-6000"),
    "glm-5.3-flash-tp4": (FLASH, "H200"),
    "glm-5.3-flash-tp4-96gb": (FLASH, "RTX-PRO-6000"),
}


@pytest.mark.parametrize(
    "name", [full_unless(path.stem.endswith("tp2-96gb"), path.stem) for path in sorted(ROOT.glob("configs/glm-*.yaml"))]
)
def test_shipped_configs_fit_the_gpus_that_they_name_and_hold_what_they_say(plan, name):
    (values, gpu), text = SHIPPED[name], (ROOT / f"configs/{name}.yaml").read_text()
    result = plan(values, "--gpu", gpu, **yaml.safe_load(text)["applications"][0]["args"])
    assert result.exit_code == 0 and min(figures(result, "max_model_len")) >= (32768 if "24gb" in name else 131072)
    for said in re.findall(r"about ([\d,]+) tokens", text):
        assert 1 <= min(figures(result, "max_total_tokens")) / int(said.replace(",", "")) < 1.1


@pytest.mark.parametrize(
    ("options", "args", "cause"),
    [
        (["--gpu", "H900"], {}, "not one of H100"),
        (["--gpu-memory", "141"], {}, "with its unit"),
        (["--gpu-memory", "lots"], {}, "with its unit"),
        (["--gpu", "H200", "--gpu-memory", "80GB"], {}, "not both"),
        (["--gpu", "H200"], {"device": "cpu"}, "device: cpu"),
        (["--gpu", "H200"], {"max_model_length": 5}, "max_model_length: unknown key"),
        (["--gpu", "H200"], {"max_model_len": 10**7}, "positions"),
        (["--gpu", "H200"], {"deployments": [{"name": "Admission", "user_config": {"watts": 1}}]}, "watts: unknown"),
        (["--gpu", "H200"], {"deployments": [{"name": "Decod"}]}, "no deployment named Decod"),
        (["--gpu", "H200"], {"deployments": [{"name": "Admission", "num_replicas": 2}]}, "num_replicas: 2"),
        (["--gpu", "A100-40GB"], {"kv_cache_dtype": "fp8"}, "kv_cache_dtype: fp8 needs a GPU with FP8"),
        ([], {"device": "cuda"}, "--gpu H200"),
    ],
)
def test_bad_input_is_named(plan, options, args, cause):
    result = plan(GLM_46, *options, **args)
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "Can't read"),
        ("a: [", "Can't read"),
        ("- 1", "not a Serve config"),
        ("applications: [{import_path: other.app:build}]", "no application"),
        ("{kind: RayService, spec: {serveConfigV2: {applications: []}}}", "after `serveConfigV2: |`"),
        ("{kind: RayService, spec: {serveConfigV2: 'a: ['}}", "Can't read the serveConfigV2 of"),
    ],
)
def test_a_file_that_is_no_config_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "deploy.yaml").write_text(text)
    result = invoke("plan", tmp_path / "deploy.yaml")
    assert result.exit_code == 1 and cause in result.stderr and "deploy.yaml" in result.stderr


def test_a_models_config_json_is_told_to_give_its_folder(checkpoint, monkeypatch):
    monkeypatch.chdir(folder := checkpoint().folder)
    for path in (folder / "config.json", "config.json"):
        result = invoke("plan", path)
        assert result.exit_code == 1 and result.stderr.endswith(f"Give the model's folder: {folder}\n")
    assert "one of a model's files" in invoke("plan", "zai-org/GLM-5.2-FP8/config.json").stderr


def test_a_rayservice_is_planned_as_its_serve_config_and_is_not_served(plan, tmp_path):
    options = ["--gpu", "H100", "--host-memory", "1TiB", "--json"]
    alone = plan(SLICES["glm-4.6-rank"] | {"num_hidden_layers": 2}, *options, tensor_parallel_size=1)
    manifest = {"kind": "RayService", "spec": {"serveConfigV2": (tmp_path / "deploy.yaml").read_text()}}
    (path := tmp_path / "service.yaml").write_text(yaml.safe_dump(manifest))
    assert alone.exit_code == 0
    assert invoke("plan", path, *options).stdout == alone.stdout
    assert "kubectl apply" in invoke("rollout", path).stderr


def test_the_installed_command_plans_the_demo_in_an_ascii_locale_without_flashinfer():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("glm-ray"), "plan", "deploy.yaml"]
    narrow = os.environ | {"PYTHONIOENCODING": "ascii", "COLUMNS": "40"}
    result = subprocess.run([*command, "--gpu", "H100"], cwd=ROOT, env=narrow, capture_output=True, text=True)
    assert result.returncode == 0 and "It fits." in result.stdout
    assert set(re.findall(r"\| +(torch|flashinfer)$", result.stderr, re.MULTILINE)) == {"torch"}


@pytest.mark.full
def test_two_hosts_of_h100s_hold_two_million_tokens_of_glm_5(plan):
    args = yaml.safe_load((ROOT / "configs/glm-5.2-fp8-2x8-h100.yaml").read_text())["applications"][0]["args"]
    record = json.loads(plan(GLM_53, "--gpu", "H100", "--gpus", 16, "--json", **args).stdout)
    assert record["fits"] and record["hosts"] == 2 and record["pools"]["decode"]["kv_tokens"] >= 2_000_000


@pytest.mark.full
def test_the_large_rayservice_fits_the_gpus_that_it_asks_ray_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GLM_53))
    record = json.loads(
        invoke("plan", ROOT / "configs/kuberay/unlike-pools.yaml", "--model", tmp_path, "--json").stdout
    )
    assert (record["fits"], record["gpus"], record["hosts"]) == (True, 96, 12)
    assert min(pool["kv_tokens"] for pool in record["pools"].values()) >= 2_000_000


@pytest.mark.full
@pytest.mark.parametrize(
    ("args", "least_tokens"), [({}, 2_000_000), ({"kv_cache_dtype": "fp8", "context_parallel_size": 8}, 3_200_000)]
)
def test_eight_h200s_hold_millions_of_tokens_of_glm_5_and_the_plan_shows_each_division(plan, args, least_tokens):
    record = json.loads(plan(GLM_53, "--gpu", "H200", "--json", tensor_parallel_size=8, **args).stdout)
    assert record["context_parallel_size"] == 8
    for pool in record["pools"].values():
        by_size = pool["kv_tokens_by_context_parallel_size"]
        assert pool["kv_tokens"] == by_size["8"] >= least_tokens
        assert args or (list(by_size) == ["1", "2", "4", "8"] and by_size["4"] < least_tokens)
