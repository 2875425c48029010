"""The policy alone. test_other_clusters.py has Serve follow it."""

from types import SimpleNamespace

import pytest

from glm_ray.actors.autoscaling import DEMAND
from glm_ray.app import follow_demand


@pytest.mark.parametrize(
    ("metrics", "replicas"),
    [
        ({DEMAND: {"a": 1.0, "b": 1.2}}, 2),
        ({DEMAND: {"a": 1.0, "b": 7.0}}, 4),
        ({DEMAND: {"a": 0.0}}, 1),
        ({DEMAND: {}}, 3),
        (None, 3),
    ],
)
def test_it_rounds_the_mean_demand_up_never_asks_for_none_and_changes_nothing_without_reports(metrics, replicas):
    assert follow_demand(SimpleNamespace(aggregated_metrics=metrics, target_num_replicas=3))[0] == replicas
