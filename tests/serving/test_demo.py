"""The demo as it is shipped: in deploy.yaml, and in the wheel."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest
import torch
import yaml

from glm_ray.config.settings import Settings
from glm_ray.models.loader.locating import locate
from tests.support.client import Client
from tests.support.commands import finish, read_until
from tests.support.demo import assert_answers_like_the_source_model
from tests.support.evaluation import evaluate
from tests.support.server import ROOT, Server, free_port

ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def deploy_yaml():
    return yaml.safe_load((ROOT / "deploy.yaml").read_text())


@pytest.mark.full
class TestDeployYaml:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        with Server(tmp_path_factory.mktemp("demo"), deploy_yaml(), ON_CPU) as server:
            yield server

    def test_answers(self, server):
        assert [(replica["role"], len(replica["shard_pids"])) for replica in server.replicas()] == [
            ("prefill", 4),
            ("decode", 4),
        ]
        assert_answers_like_the_source_model(server)

    def test_lm_eval_scores_it_as_its_own_back_end_does(self, server, tmp_path):
        folder = locate(Settings(model="demo"), weights=True)
        served = f"model=demo,base_url={server.url}/v1/completions,tokenizer={folder},num_concurrent=4"
        scores, responses = evaluate(tmp_path, "local-completions", served)
        expected_scores, expected = evaluate(tmp_path, "hf", f"pretrained={folder},dtype=float32")
        assert scores == expected_scores and responses["write"] == expected["write"]
        assert 0 < scores["write"]["exact_match,stripped"] < 1 and 0 < scores["choose"]["acc,none"] < 1
        pairs = [[pair for question in run["choose"] for [pair] in question] for run in (responses, expected)]
        for (logprob, is_greedy), (expected_logprob, expected_greedy) in zip(*pairs, strict=True):
            assert (float(logprob), is_greedy) == (pytest.approx(float(expected_logprob), abs=1e-3), expected_greedy)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    copy = shutil.copytree(ROOT, scratch / "checkout", symlinks=True, ignore=ignored)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--wheel-dir", scratch, copy], check=True)
    shutil.rmtree(copy)
    return next(scratch.glob("*.whl"))


def test_the_wheel_has_every_module_and_one_top_level_package(wheel):
    sources = {path.relative_to(ROOT / "glm_ray") for path in (ROOT / "glm_ray").rglob("*.py")}
    sources |= {path.relative_to(ROOT) for folder in ("actors", "kernels") for path in (ROOT / folder).rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.endswith(".py")} == {f"glm_ray/{path}" for path in sources}


def test_the_wheel_has_the_example_configs_and_the_dashboard(wheel):
    shipped = [path for path in (ROOT / "deploy.yaml", *(ROOT / "configs").rglob("*")) if path.is_file()]
    with zipfile.ZipFile(wheel) as archive:
        assert all(archive.read(f"glm_ray/examples/{path.relative_to(ROOT)}") == path.read_bytes() for path in shipped)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_glm_ray_serve_demo_from_a_wheel_in_an_empty_folder(wheel, tmp_path):
    """Without the dev extra, whose packages could hide a missing dependency or hold back an incompatible one."""
    venv.create(tmp_path / "venv", with_pip=True)
    python, same_torch = tmp_path / "venv/bin/python", f"torch=={torch.__version__.partition('+')[0]}"
    subprocess.run([python, "-m", "pip", "install", "-q", wheel, same_torch], check=True)
    (empty := tmp_path / "empty").mkdir()
    client = Client(tmp_path, port := free_port())
    command = [tmp_path / "venv/bin/glm-ray", "serve", "demo", "--port", str(port)]
    environment = os.environ | {"PYTHONPATH": "", "XDG_STATE_HOME": str(tmp_path)}
    with subprocess.Popen(command, cwd=empty, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            read_until(process, "glm-ray is ready")
            assert_answers_like_the_source_model(client)
        finally:
            process.terminate()
        finish(process, 0)
