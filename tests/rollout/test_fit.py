"""How a rollout counts GPUs and memory. Of eight GPUs, a neighbour holds two and the running version four."""

from pathlib import Path

import pytest

from glm_ray.config.hardware import Node
from glm_ray.config.model_files import parse_config
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.memory.sizing import GIB, Footprint, Scratch
from glm_ray.power.telemetry import GpuFacts
from glm_ray.tools.rollout.planning.fit import check_fit
from glm_ray.worker import profile_run
from tests.models.test_published_totals import GLM_46, GLM_53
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


@pytest.fixture
def fleet(cluster, monkeypatch):
    """fleet(kinds of its hosts of 8 GPUs, replicas, **args) checks a model of 800 GiB. `old` has a host of each."""
    facts = {"H100": (80, 700, 90), "H200": (140, 500, 90), "A100": (80, 400, 80)}

    def measure(settings, config, has_fp8):
        page_bytes = 2**20 // (2 if settings.kv_cache_dtype == "fp8" else 1)
        return Footprint(1, 2**17, 800 * GIB // settings.num_ranks, 0, page_bytes, 0, Scratch(), has_fp8=has_fp8)

    def survey(node_id, runtime_env):
        gib, watts, capability = facts[node_id[:4]]
        return [GpuFacts(node_id, gib * GIB, watts, capability)] * 8

    def check(kinds, family="glm4_moe", replicas=(), **args):
        nodes = {f"{kind}-{index}": Node(8, 2**41, frozenset([kind])) for index, kind in enumerate(kinds.split())}
        held = dict.fromkeys({name[:4]: name for name in nodes}.values(), 8)
        monkeypatch.setattr(cluster, "nodes", lambda: nodes)
        monkeypatch.setattr(cluster, "free_gpus", lambda: {name: 8 - held.get(name, 0) for name in nodes})
        monkeypatch.setattr(cluster, "held_gpus", lambda _: held)
        deployments = [{"name": name, "num_replicas": count} for name, count in dict(replicas).items()]
        settings = Settings.parse({"model": "m", "device": "cuda", "tensor_parallel_size": 8} | args)
        config = parse_config(GLM_53 if family == "dsa" else GLM_46, {}, Path())
        return check_fit(
            cluster, Application("glm", settings, {"deployments": deployments}), config, [], ["old"], print
        )

    monkeypatch.setattr(profile_run, "measure", measure)
    monkeypatch.setattr(cluster, "gpus", survey)
    return check


TWO_H100_HOSTS = {"accelerator_type": "H100", "pipeline_parallel_size": 2}
UNLIKE = {"prefill": TWO_H100_HOSTS, "decode": {"accelerator_type": "H200"}}


def test_each_pool_is_checked_on_its_own_kind_of_gpu_and_both_must_have_room_beside_what_runs(fleet):
    assert fleet("H100 H100 H100 H200 H200", **UNLIKE) is True
    assert fleet("H100 H100 H200 H200 H200", **UNLIKE) is False
    decode = UNLIKE["decode"] | {"power_limit_ceiling_watts": 500}
    assert fleet("H100 H100 H200", prefill=TWO_H100_HOSTS, decode=decode) is False


@pytest.mark.parametrize(
    ("kinds", "args", "said"),
    [
        ("H100 H200 H200", UNLIKE, r"needs 16 GPUs of accelerator_type H100 \(1 x 2 stages x 8 shards"),
        ("H100 H100 H200", UNLIKE | {"replicas": {"Decode": 2}}, "needs 16 GPUs of accelerator_type H200"),
        ("H100 H100 H200", UNLIKE | {"power_limit_ceiling_watts": 500}, "H100-0.*700 W"),
        ("H100 H100 H200", {"prefill": TWO_H100_HOSTS}, "each decode shard needs.*No setting.*in 2 stages"),
        (
            "H100 H100 H200",
            UNLIKE | {"prefill": {"accelerator_type": "H100"}},
            "with prefill.pipeline_parallel_size: 2.$",
        ),
        ("H100 H200", UNLIKE | {"prefill": {"accelerator_type": "H100"}}, "No setting makes it fit on these GPUs"),
        ("H100 H100", {}, r"It fits with pipeline_parallel_size: 2, mode: colocated\.$"),
        (
            "A100 A100 H200",
            UNLIKE | {"prefill": TWO_H100_HOSTS | {"accelerator_type": "A100"}, "family": "dsa"},
            "Only one pool's GPUs have FP8",
        ),
    ],
)
def test_what_a_pool_lacks_is_named(fleet, kinds, args, said):
    with pytest.raises(DeploymentError, match=said):
        fleet(kinds, **args)


@pytest.mark.parametrize(("kind", "is_offered"), [("H100", True), ("A100", False)])
def test_an_fp8_cache_is_offered_to_one_pool_only_if_the_other_could_have_it(fleet, kind, is_offered):
    decode = {"accelerator_type": "H200", "max_total_tokens": 2_500_000}
    with pytest.raises(DeploymentError, match=r"It fits with decode\.max_total_tokens: 1") as caught:
        fleet(f"{kind} {kind} H200", prefill=TWO_H100_HOSTS | {"accelerator_type": kind}, decode=decode)
    assert ("or with kv_cache_dtype: fp8" in str(caught.value)) == is_offered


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
