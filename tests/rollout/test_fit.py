"""How a rollout counts GPUs and memory. Of eight GPUs, a neighbour holds two and the running version four."""

import pytest

from glm_ray.config.hardware import Node
from glm_ray.memory.sizing import Footprint, Scratch
from glm_ray.worker import profile_run
from tests.support.neighbour import NEIGHBOUR_WITH_TWO_GPUS
from tests.support.rollouts import application, kill


@pytest.fixture
def skips_the_memory_plan():
    """Here it runs."""


@pytest.fixture
def eight_gpus(cluster):
    cluster.node = Node(gpus=8, memory_bytes=2**40)
    cluster.serve_run(application(tensor_parallel_size=2), NEIGHBOUR_WITH_TWO_GPUS)
    return cluster


def candidate(**args):
    return application(**{"tensor_parallel_size": 2, "device": "cuda", "max_num_seqs": 4} | args)


@pytest.mark.parametrize(
    ("args", "method", "said"),
    [
        ({"mode": "colocated", "power_limit_ceiling_watts": 700}, "side by side", "under the power ceiling"),
        ({}, "stop first", "THERE WILL BE A GAP"),
    ],
)
def test_the_free_gpus_decide_the_method(eight_gpus, roll, args, method, said):
    result = roll(candidate(**args))
    assert (result.status, result.record["method"]) == (0, method) and said in result.output


def test_the_gpus_of_a_killed_rollouts_candidate_count_as_free(eight_gpus, roll):
    roll(candidate(mode="colocated"), when={"It is ready": kill})
    assert eight_gpus.free_gpus() == {"node": 0}
    result = roll(candidate(mode="colocated"))
    assert (result.status, result.record["method"]) == (0, "side by side")


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"power_limit_ceiling_watts": 600}, "700 W, above power_limit_ceiling_watts (600)"),
        ({"max_total_tokens": 2**26}, "The memory plan is"),
        ({"tensor_parallel_size": 4}, "has 6. That leaves out the GPUs of its neighbours"),
    ],
)
def test_what_does_not_fit_is_refused(eight_gpus, roll, args, said):
    result = roll(candidate(**args))
    assert (result.record["outcome"], eight_gpus.configs_sent) == ("refused", 0) and said in result.record["error"]


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ({"tensor_parallel_size": 2}, "It fits with tensor_parallel_size: 4, mode: colocated."),
        ({"tensor_parallel_size": 4, "mode": "colocated"}, "it needs 8 of them on one host"),
    ],
)
def test_advice_needs_no_more_gpus_than_the_neighbours_leave(eight_gpus, roll, monkeypatch, args, advice):
    def measure(settings, config, has_fp8):
        weight_bytes = (30 << 30) * args["tensor_parallel_size"] // settings.tensor_parallel_size
        return Footprint(1, 4096, weight_bytes, workspace_bytes=0, page_bytes=1024, state_bytes=0, scratch=Scratch())

    monkeypatch.setattr(profile_run, "measure", measure)
    assert advice in roll(candidate(**args)).record["error"]


def test_an_fp8_cache_is_refused_on_gpus_without_fp8(eight_gpus, roll):
    eight_gpus.gpu = eight_gpus.gpu._replace(capability=80)
    assert "kv_cache_dtype: fp8 needs a GPU with FP8" in roll(candidate(kv_cache_dtype="fp8")).record["error"]


def test_gpus_that_nvml_cannot_see_are_refused(eight_gpus, roll):
    eight_gpus.gpu = None
    assert "NVML shows no GPU" in roll(candidate()).record["error"]


def test_where_the_builder_would_wait_for_gpus_a_rollout_does_not_plan_for_the_cpu(serving, roll):
    serving.cluster_kind = "managed"
    output = roll(application(max_num_seqs=7)).output
    assert "needs 8 GPUs" in output and "has 0. A rollout checks" in output and "Waiting for GPU" not in output


def test_on_the_cpu_the_hosts_memory_counts(serving, roll):
    serving.node = Node(gpus=0, memory_bytes=2**34)
    assert "The memory plan is" in roll(application(max_total_tokens=2**34)).record["error"]
