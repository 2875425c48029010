"""deploy.yaml as shipped, through the openai SDK, against the model that the demo was made from."""

import shutil
import subprocess
import sys
import time
import venv
import zipfile

import openai
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from glm_ray.config.settings import Settings
from glm_ray.models.loader.demo import SOURCE
from glm_ray.models.loader.locating import locate
from tests.support.evaluation import evaluate
from tests.support.server import ROOT, Server

QUESTIONS = ["What is the capital of France?", "Name three primary colours, and say why the sky is blue."]
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def deploy_yaml():
    return yaml.safe_load((ROOT / "deploy.yaml").read_text())


def assert_answers_like_the_source_model(server):
    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    source = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    assert [model.id for model in client.models.list()] == ["demo"]
    answers = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = source.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(output, skip_special_tokens=True))

        asked = {"model": "demo", "messages": messages, "temperature": 0, "max_tokens": 24}
        reply = client.chat.completions.create(**asked)
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (answers[-1], len(output))
        chunks = client.chat.completions.create(**asked, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answers[-1]
    assert "Paris" in answers[0]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="gpt-4", prompt="hi")


class TestDeployYaml:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        started_s = time.monotonic()
        with Server(tmp_path_factory.mktemp("demo"), deploy_yaml(), ON_CPU) as server:
            assert time.monotonic() - started_s < 180
            yield server

    def test_answers(self, server):
        assert [(each["role"], len(each["shard_pids"])) for each in server.replicas()] == [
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
        pairs = [[pair for question in own["choose"] for [pair] in question] for own in (responses, expected)]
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


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_deploy_yaml_from_a_wheel_in_a_new_environment(wheel, tmp_path):
    """Without the dev extra, whose packages could hide a missing dependency or hold back an incompatible one."""
    venv.create(tmp_path / "venv", with_pip=True)
    python, same_torch = tmp_path / "venv/bin/python", f"torch=={torch.__version__.partition('+')[0]}"
    subprocess.run([python, "-m", "pip", "install", "-q", wheel, same_torch], check=True)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")  # only to keep Ray on loopback
    with Server(tmp_path, deploy_yaml(), ON_CPU | {"PYTHONPATH": ""}, cwd=tmp_path, python=python) as server:
        assert_answers_like_the_source_model(server)
