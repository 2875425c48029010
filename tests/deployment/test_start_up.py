"""How a deployment's start fails, and what it survives."""

import asyncio
import json
import shutil

import pytest

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.memory.sizing import MIB, Memory, make_plan
from glm_ray.replica import startup
from glm_ray.worker.profile_run import measure
from tests.support.comparison import assert_matches
from tests.support.deployment import Deployment, small
from tests.support.scripted_start import opened_start_up


def cause_of_failure(deployment):
    with pytest.raises(DeploymentError) as caught, deployment:
        pass
    return str(caught.value)


def test_a_plan_that_is_one_mib_short_is_refused_before_loading(checkpoint, tmp_path):
    args = small(checkpoint(), mode="colocated", max_total_tokens=4096)
    settings, deployment = Settings.parse(args), Deployment(tmp_path, args)
    plan = make_plan(settings, "decode", measure(settings, read_config(checkpoint().folder)), Memory.of_host())
    (deployment.faults / "memory-bytes").write_text(str(plan.planned_bytes - MIB))
    cause = cause_of_failure(deployment)
    assert cause.startswith("The memory plan is 1 MiB short") and "It fits with max_total_tokens: 3" in cause
    assert not (deployment.faults / "loading").exists()


def test_a_gpu_whose_limit_is_above_the_ceiling_is_refused_before_loading(checkpoint, tmp_path):
    args = small(checkpoint(), mode="colocated", power_limit_ceiling_watts=600)
    cause = cause_of_failure(deployment := Deployment(tmp_path, args, simulated_gpu=True))
    assert cause.startswith("GPU GPU-0 has a power limit of 700 W, above power_limit_ceiling_watts (600)")
    assert not (deployment.faults / "loading").exists()


def test_a_first_all_reduce_that_hangs_between_gpus_is_given_up_with_the_usual_causes(monkeypatch):
    monkeypatch.setattr(startup, "_CONNECT_TIMEOUT_S", 0.1)
    start_up = opened_start_up(Settings(model="m", device="cuda"), hangs_in="connect")
    with pytest.raises(DeploymentError, match=r"had not ended.*ACS.*NCCL_P2P_DISABLE=1"):
        asyncio.run(start_up.load({}.setdefault))


def test_a_shard_that_cannot_load_names_the_tensor(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint().folder, tmp_path / "copy")
    (folder / "config.json").write_text(json.dumps(checkpoint().config | {"n_routed_experts": 13}))
    cause = cause_of_failure(Deployment(tmp_path, small(checkpoint(), mode="colocated") | {"model": str(folder)}))
    assert cause.startswith("Tensor model.layers.1.mlp.gate.weight has shape [12, 256]")


def test_a_rank_may_load_for_longer_than_a_collective_may_wait(checkpoint, tmp_path):
    deployment = Deployment(tmp_path, small(checkpoint(), tensor_parallel_size=2, mode="colocated", step_timeout_s=4))
    (deployment.faults / "slow-load-1").write_text("6")
    with deployment:
        assert_matches(checkpoint(), [1, 2, 3], deployment.complete([1, 2, 3]))
