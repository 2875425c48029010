"""The pools' autoscaling policy: `policy: {policy_function: glm_ray.app:follow_demand}`."""

import math
from statistics import fmean
from typing import Any

from ray.serve.config import AutoscalingContext

DEMAND = "demand"  # Admission's estimate of the replicas that a pool needs, which each of them passes on


def follow_demand(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Serve applies the bounds and the delays. Never zero: no replica would be left to report new demand."""
    reports = (context.aggregated_metrics or {}).get(DEMAND)
    return max(1, math.ceil(fmean(reports.values()))) if reports else context.target_num_replicas, {}
