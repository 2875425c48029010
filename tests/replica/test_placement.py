"""What a replica asks Ray for. tests/serving/test_stages_on_nodes.py has Ray's answers."""

import pytest

from glm_ray.actors.placement import bundle_of, bundles, check_strategy, gpu_share
from glm_ray.config.parallel import ParallelLayout
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError


def pool(**values):
    return Settings(model="m", device="cuda", **values)


@pytest.mark.parametrize(
    ("stages", "shards", "shards_per_gpu", "gpus"),
    [
        (1, 2, 1, [0, 1, 1]),
        (2, 8, 1, [8, 8]),
        (3, 4, 3, [2, 2, 2]),  # Ray takes no fraction above 1
        (2, 2, 6, [0.3333, 0.3333]),
        (2, 1, 2, [0.5, 0.5]),
    ],
)
def test_every_shard_has_room_in_its_bundle(stages, shards, shards_per_gpu, gpus):
    settings = pool(pipeline_parallel_size=stages, tensor_parallel_size=shards, shards_per_gpu=shards_per_gpu)
    assert [bundle.get("GPU", 0) for bundle in bundles(settings)] == gpus
    places = [bundle_of(settings, rank) for rank in range(settings.num_ranks)]
    assert all(places.count(index) * gpu_share(settings) <= room for index, room in enumerate(gpus))


def test_a_stage_is_one_bundle_and_the_last_is_with_the_replicas_actor():
    settings = pool(pipeline_parallel_size=3, tensor_parallel_size=2)
    layout = ParallelLayout.from_settings(settings)
    assert [{bundle_of(settings, rank) for rank in layout.ranks_of(stage)} for stage in range(3)] == [{2}, {1}, {0}]


def test_each_pool_asks_for_its_own_kind_of_gpu():
    settings = pool(accelerator_type="H200", prefill={"accelerator_type": "H100", "pipeline_parallel_size": 2})
    for role, kind in (("prefill", "H100"), ("decode", "H200")):
        with_gpus = [bundle for bundle in bundles(settings.for_pool(role)) if "GPU" in bundle]
        assert with_gpus and all(bundle.keys() == {"CPU", "GPU", f"accelerator_type:{kind}"} for bundle in with_gpus)


def test_only_stages_may_be_spread():
    spread = {"placement_group_strategy": "STRICT_SPREAD"}
    check_strategy(pool(pipeline_parallel_size=2), "decode", spread)
    with pytest.raises(DeploymentError, match=r"Decode has placement_group_strategy: STRICT_SPREAD.*must share a host"):
        check_strategy(pool(), "decode", spread)
