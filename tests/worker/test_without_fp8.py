"""A GPU without FP8, as the A100 is: the CPU and meta tensors pretend to be one."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.replica import local
from glm_ray.replica.rank import Rank
from glm_ray.worker.profile_run import measure
from tests.support.checkpoints import random_prompt
from tests.support.comparison import SMALL_SIZES
from tests.support.engines import low_precision_error, start
from tests.support.hopper import pretend_architecture

A100 = ARCHITECTURES[80]


def settings_for(model, **values):
    fixed = {"model": str(model.folder), "tensor_parallel_size": 1, "dtype": "bfloat16"}
    return Settings.parse(SMALL_SIZES | fixed | values)


def test_fp8_weights_stay_in_fp8_and_no_activation_is_rounded_to_it(checkpoint, monkeypatch):
    model, prompts, dtypes, linear = checkpoint("block", "glm_moe_dsa"), [random_prompt(50)], set(), reference.linear
    with_fp8 = low_precision_error(model, start(model.folder, dtype="bfloat16"), prompts)

    def recorded_linear(x, weight, *rest):
        dtypes.add((x.values.dtype, weight.values.dtype))
        return linear(x, weight, *rest)

    monkeypatch.setattr(reference, "linear", recorded_linear)
    pretend_architecture(monkeypatch, A100)
    assert low_precision_error(model, start(model.folder, dtype="bfloat16"), prompts) < with_fp8
    assert dtypes == {(torch.bfloat16, FP8)}


@pytest.mark.parametrize(("family", "has_index_keys"), [("glm4_moe_lite", False), ("glm5_next", True)])
def test_the_plan_and_the_transfers_hash_follow_the_index_keys(checkpoint, monkeypatch, family, has_index_keys):
    settings = settings_for(checkpoint("block", family))
    with_fp8 = local.local_worker(settings)
    pretend_architecture(monkeypatch, A100)
    without = local.local_worker(settings)
    assert (without.kv_format_id != with_fp8.kv_format_id) == has_index_keys
    assert (without.runner.limits.page_bytes > with_fp8.runner.limits.page_bytes) == has_index_keys
    cache = without.runner.cache
    pool_bytes = sum(region.memory.nbytes for region in cache.regions)
    assert pool_bytes == without.runner.limits.page_bytes * len(cache.regions[0].memory)


def test_a_replicas_rank_plans_for_its_own_gpu(checkpoint, monkeypatch):
    model = checkpoint("block", "glm_moe_dsa")
    settings, config = settings_for(model), read_config(model.folder)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    pretend_architecture(monkeypatch, A100)
    rank = Rank(settings, "decode", 0, "127.0.0.1", b"", None)
    planned, usual = rank.open(config).footprints[1], measure(settings, config)
    rank.stop()
    assert planned == measure(settings, config, has_fp8=False) != replace(usual, has_fp8=False)


def test_an_fp8_cache_is_refused_before_the_weights_are_looked_for(checkpoint, monkeypatch):
    settings, locate = settings_for(checkpoint(), kv_cache_dtype="fp8"), Mock(wraps=local.locate)
    monkeypatch.setattr(local, "locate", locate)
    pretend_architecture(monkeypatch, A100)
    with pytest.raises(DeploymentError, match=r"kv_cache_dtype: fp8 needs a GPU with FP8.*Set kv_cache_dtype: auto"):
        local.local_worker(settings)
    locate.assert_called_once_with(settings, weights=False)
