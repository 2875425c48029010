"""The nodes of a running Ray cluster, as `glm-ray doctor --cluster` uses them. Each process is an actor."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from glm_ray.errors import CommandError
from glm_ray.tools.doctor.cluster import survey
from glm_ray.tools.doctor.cluster.nodes import NodeError
from glm_ray.tools.doctor.findings import Finding
from glm_ray.tools.rollout.cluster import connected

_RESERVATION_TIMEOUT_S = 10.0
_REASON_CHARACTERS = 400


def _reason(error: RayError) -> str:
    """Ray puts a traceback, or the actor's ids, before the cause."""
    text = f"{type(error.cause).__name__}: {error.cause}" if isinstance(error, RayTaskError) else str(error)
    return re.sub(r"\x1b\[\d+m", "", text).strip().rpartition("\n")[2][:_REASON_CHARACTERS].rstrip(".")


class _Actor:
    def __init__(self, handle: Any, node_name: str, timeout_s: float) -> None:
        self._handle, self._node_name, self._timeout_s = handle, node_name, timeout_s

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await asyncio.wait_for(getattr(self._handle, method).remote(*arguments), self._timeout_s)
        except RayError as error:
            raise NodeError(f"on {self._node_name}, {_reason(error)}") from None
        except TimeoutError:
            raise NodeError(f"{self._node_name} gave no result in {self._timeout_s:g} s (--timeout)") from None


class RayNode:
    def __init__(self, name: str, entry: dict[str, Any], timeout_s: float, cleanup: ExitStack) -> None:
        self.name, self.address, self.num_gpus = name, entry["NodeManagerAddress"], entry["Resources"].get("GPU", 0)
        self._id, self._timeout_s, self._cleanup = entry["NodeID"], timeout_s, cleanup
        self._reservation: Any = None

    async def reserve_gpu(self) -> bool:
        if available_resources_per_node().get(self._id, {}).get("GPU", 0) < 1:
            return False
        group = ray.util.placement_group([{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": self._id}])
        if not await asyncio.to_thread(group.wait, _RESERVATION_TIMEOUT_S):  # what is free may be parts of several
            ray.util.remove_placement_group(group)
            return False
        self._cleanup.callback(ray.util.remove_placement_group, group)
        self._reservation = group
        return True

    @contextmanager
    def process(self, kind: type, *arguments: Any, on_gpu: bool = False) -> Iterator[_Actor]:
        place: Any = NodeAffinitySchedulingStrategy(self._id, soft=False)
        variables = {"CUDA_VISIBLE_DEVICES": ""}
        if on_gpu:
            place = PlacementGroupSchedulingStrategy(self._reservation)
            variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0"}  # whatever the node says, hide the others
        actor_class: Any = ray.remote(kind)
        handle = actor_class.options(
            num_cpus=0, num_gpus=int(on_gpu), scheduling_strategy=place, runtime_env={"env_vars": variables}
        ).remote(*arguments)
        try:
            yield _Actor(handle, self.name, self._timeout_s)
        finally:
            ray.kill(handle)


def _name(entry: dict[str, Any]) -> str:
    return f"{entry['NodeManagerHostname']} ({entry['NodeManagerAddress']})"


def _lost(entries: list[dict[str, Any]]) -> list[Finding]:
    """Nodes that died, and are not back. Those that an autoscaler or an operator ended are no fault."""
    alive = {_name(entry) for entry in entries if entry["Alive"]}
    died = {_name(entry): entry for entry in entries if entry["DeathReason"] == NodeDeathInfo.UNEXPECTED_TERMINATION}
    advice = "Start Ray on it again, unless another node has taken its place."
    return [
        Finding("node", "warning", f"{name} has left the cluster: {entry['DeathReasonMessage']}", advice)
        for name, entry in died.items()
        if name not in alive
    ]


def _network_order(entry: dict[str, Any]) -> bytes:
    """Neighbours in this order are measured together. A node's address may also be a name."""
    try:
        return ip_address(entry["NodeManagerAddress"]).packed
    except ValueError:
        return entry["NodeManagerAddress"].encode()


@contextmanager
def cluster_nodes(address: str | None, timeout_s: float) -> Iterator[tuple[list[RayNode], list[Finding]]]:
    """The live nodes, and a finding for each that was lost."""
    ray.cloudpickle.register_pickle_by_value(survey)
    try:
        with connected(address), ExitStack() as cleanup:
            entries = ray.nodes()
            live = sorted((entry for entry in entries if entry["Alive"]), key=_network_order)
            counts, nodes = Counter(map(_name, live)), []
            for entry in live:
                name = _name(entry) if counts[_name(entry)] == 1 else f"node {entry['NodeID'][:8]} on {_name(entry)}"
                nodes.append(RayNode(name, entry, timeout_s, cleanup))
            yield nodes, _lost(entries)
    except RayError as error:
        raise CommandError(f"Ray's head failed to answer: {_reason(error)}. Read its gcs_server.out.") from None
