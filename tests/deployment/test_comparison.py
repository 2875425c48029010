"""Every shape of deployment against transformers. TP4 disaggregated has its own file, which goes further."""

import pytest

from tests.support.comparison import SMALL_SIZES, compare_over_http
from tests.support.families import MLA_FAMILIES
from tests.support.server import Server, serve_config


def full(*values, family="glm4_moe"):
    return pytest.param(*values, family, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("ranks", "mode", "quantisation", "family"),
    [
        (1, "disaggregated", "channel", "glm4_moe"),
        (4, "colocated", "block", "glm4_moe"),
        full(1, "colocated", None),
        full(1, "disaggregated", None),
        full(4, "colocated", None),
        full(2, "disaggregated", "block"),
        full(8, "colocated", "channel"),
        *(full(4, "colocated", "block", family=family) for family in MLA_FAMILIES),
    ],
)
def test_equals_transformers(checkpoint, tmp_path, ranks, mode, quantisation, family):
    model = checkpoint(quantisation, family)
    args = SMALL_SIZES | {"model": str(model.folder), "tensor_parallel_size": ranks, "mode": mode}
    with Server(tmp_path, serve_config(args, import_path="glm_ray.app:build")) as server:
        assert [len(replica["shard_pids"]) for replica in server.replicas()] == [ranks] * (1 + (mode != "colocated"))
        compare_over_http(server, model)
