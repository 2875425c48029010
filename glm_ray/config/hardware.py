"""Settles `device` and `dtype` against a cluster, before anything is loaded. No Ray, no torch."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from typing import Any, Literal, NamedTuple

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.parallel import context_parallel_sizes
from glm_ray.config.settings import DEMO, Role, Settings, first_replicas
from glm_ray.config.stages import cut_into_stages
from glm_ray.errors import DeploymentError

ACCELERATOR_PREFIX = "accelerator_type:"  # of the resource by which Ray names a node's kind of GPU
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2}
_HOST_MEMORY_SHARE = 0.8  # the rest is for KV, the processes themselves and the system
_WAYS_TO_FIT = (
    "lower tensor_parallel_size, pipeline_parallel_size or num_replicas, use mode: colocated, let shards share a GPU "
    "with shards_per_gpu, or set device: cpu"
)

# local: one machine, started by the program that uses it. manual: `ray start`, so workers may join.
# managed: KubeRay or Ray's autoscaler starts the workers, after the head.
ClusterKind = Literal["local", "manual", "managed"]
Replicas = Mapping[Role, int] | int


class TooFewGpusError(DeploymentError):
    def __init__(self, shortage: str) -> None:
        super().__init__(shortage)
        self.shortage = shortage

    def __str__(self) -> str:
        return f"{self.shortage} To fit, {_WAYS_TO_FIT}."


@dataclass(frozen=True)
class Node:
    gpus: int
    memory_bytes: int
    accelerator_types: frozenset[str] | None = None  # None: Ray has not been asked, so it may be any

    @classmethod
    def of(cls, resources: dict[str, float]) -> "Node":
        """From the resources of a Ray node."""
        memory_bytes = resources.get("memory", 0) + resources.get("object_store_memory", 0)
        kinds = (name.removeprefix(ACCELERATOR_PREFIX) for name in resources if name.startswith(ACCELERATOR_PREFIX))
        return cls(int(resources.get("GPU", 0)), int(memory_bytes), frozenset(kinds))

    def has(self, accelerator_type: str | None) -> bool:
        return None in (accelerator_type, self.accelerator_types) or accelerator_type in (self.accelerator_types or ())


class _Pool(NamedTuple):
    settings: Settings
    num_replicas: int


@dataclass(frozen=True)
class _Stages:
    """Those of all of a pool's replicas."""

    count: int
    size: Fraction  # of each, in GPUs or in bytes
    accelerator_type: str | None = None


def wanted_replicas(settings: Settings, deployments: dict[str, dict[str, Any]]) -> dict[Role, int]:
    """How many each pool starts with. `deployments` is a Serve config's list, by name."""
    return {role: first_replicas(deployments.get(role.capitalize(), {})) for role in settings.roles}


def resolve(
    settings: Settings,
    config: ModelConfig,
    nodes: list[Node],
    replicas: Replicas,
    notify: Callable[[str], None],
    cluster: ClusterKind = "local",
) -> Settings:
    """Too few GPUs are an error only where no more can come.

    Elsewhere the replicas' placement groups stay pending, which is the demand that Ray's autoscaler acts on.
    """
    settings.uses_draft_layer(config)
    for role in settings.roles:
        _check_pool(settings, role, config)
    if config.no_vision_reason and not settings.language_model_only:
        notify(f"This model will refuse images, because {config.no_vision_reason}.")
    is_auto, has_gpus = settings.device == "auto", any(node.gpus for node in nodes)
    if settings.device == "cpu" or (is_auto and not has_gpus and cluster == "local"):
        return _on_cpu(settings, config, nodes, replicas)
    shortage = gpu_shortage(settings, nodes, replicas)
    is_cpu_cluster = cluster == "manual" and not has_gpus and cpu_dtype(settings, config, nodes, replicas)
    if shortage and is_auto and (settings.model == DEMO or is_cpu_cluster):
        advice = "" if cluster == "local" else " If GPU workers are still to come, set device: cuda to wait for them."
        notify(f"{shortage} {'The demo' if settings.model == DEMO else 'It'} runs on the CPU instead.{advice}")
        return _on_cpu(settings, config, nodes, replicas)
    if shortage and cluster == "local":
        raise TooFewGpusError(shortage)
    if settings.dtype == "float32":
        raise DeploymentError("dtype: float32 is for exact comparisons on CPU. Set device: cpu, or dtype: auto.")
    if shortage:
        notify(waiting_for_gpus(shortage))
    return settings.model_copy(update={"device": "cuda", "dtype": "bfloat16"})


def waiting_for_gpus(shortage: str) -> str:
    return f"Waiting for GPU workers to join. {shortage} If no more will come, {_WAYS_TO_FIT}."


def _check_pool(settings: Settings, role: Role, config: ModelConfig) -> None:
    pool = settings.for_pool(role)
    try:
        _check_lengths(pool, config)
        context_parallel_sizes(pool, config)
        cut_into_stages(pool, config)
    except DeploymentError as error:
        if not getattr(settings, role):
            raise
        raise DeploymentError(f"In the {role} pool, {error}") from None


def _check_lengths(settings: Settings, config: ModelConfig) -> None:
    if settings.max_model_len is None:
        return
    if settings.max_model_len > config.max_position_embeddings:
        raise DeploymentError(
            f"max_model_len is {settings.max_model_len}, but the model has {config.max_position_embeddings} "
            "positions. Set it to that, or to auto."
        )
    if settings.max_total_tokens and settings.max_model_len > settings.max_total_tokens:
        raise DeploymentError(
            f"max_model_len is {settings.max_model_len}, so one request would not fit into max_total_tokens "
            f"({settings.max_total_tokens}). Raise the pool, or set either to auto."
        )


def stage_gpus(pool: Settings) -> Fraction:
    """What a stage takes of its host's GPUs. One of several is one bundle: a part of one GPU, or whole ones."""
    gpus = Fraction(pool.tensor_parallel_size, pool.shards_per_gpu)
    if pool.pipeline_parallel_size == 1:
        return gpus
    return Fraction(ceil(gpus)) if gpus > 1 else Fraction(1, 1 // gpus)


def max_replicas(pool: Settings, nodes: list[Node]) -> int:
    """Of one pool, if it had the nodes to itself. Each stage lies on one host."""
    stages = sum(node.gpus // stage_gpus(pool) for node in nodes if node.has(pool.accelerator_type))
    return stages // pool.pipeline_parallel_size


def gpus_needed(pool: Settings, replicas: int) -> int:
    return ceil(replicas * pool.pipeline_parallel_size * stage_gpus(pool))


def total_gpus(settings: Settings, replicas: Replicas) -> int:
    """Of both pools."""
    return ceil(sum(stages.count * stages.size for stages in _gpu_stages(_pools(settings, replicas))))


def gpu_shortage(settings: Settings, nodes: list[Node], replicas: Replicas) -> str | None:
    pools = _pools(settings, replicas)
    for kind in dict.fromkeys(pool.accelerator_type for pool, _ in pools if pool.accelerator_type):
        of_kind = [pool for pool in pools if pool.settings.accelerator_type == kind]
        if shortage := _gpu_shortage(of_kind, [node for node in nodes if node.has(kind)], kind):
            known = sorted({name for node in nodes for name in node.accelerator_types or ()})
            return f"{shortage} Ray knows its GPUs as {' and '.join(known)}." if known else shortage
    return _gpu_shortage(pools, nodes, kind=None)


def _gpu_shortage(pools: list[_Pool], nodes: list[Node], kind: str | None) -> str | None:
    all_stages = _gpu_stages(pools)
    if _fit(all_stages, nodes, lambda node: node.gpus):
        return None
    needed = ceil(sum(stages.count * stages.size for stages in all_stages))
    shapes = Counter[str]()
    for pool, count in pools:
        stages = f"{pool.pipeline_parallel_size} stages x " if pool.pipeline_parallel_size > 1 else ""
        shapes[f"{stages}{pool.tensor_parallel_size} shards"] += count
    unit = "stage" if any(pool.pipeline_parallel_size > 1 for pool, _ in pools) else "replica"
    gpus = [node.gpus for node in nodes if node.gpus]
    spread = f" ({' + '.join(map(str, gpus))} on different hosts)" if len(gpus) > 1 else ""
    return (
        f"This deployment needs {needed} {'GPU' if needed == 1 else 'GPUs'}"
        f"{f' of accelerator_type {kind}' if kind else ''} "
        f"({' and '.join(f'{count} x {shape}' for shape, count in shapes.items())}, each {unit} on one host), "
        f"and the cluster has {sum(gpus)}{spread}."
    )


def _pools(settings: Settings, replicas: Replicas) -> list[_Pool]:
    if isinstance(replicas, int):
        return [_Pool(settings, replicas)]
    return [_Pool(settings.for_pool(role), count) for role, count in replicas.items() if count]


def _gpu_stages(pools: list[_Pool]) -> list[_Stages]:
    return [
        _Stages(count * pool.pipeline_parallel_size, stage_gpus(pool), pool.accelerator_type) for pool, count in pools
    ]


def _fit(all_stages: list[_Stages], nodes: list[Node], room_of: Callable[[Node], int]) -> bool:
    """Those with the least choice go first, each to the fullest node that has room."""
    rooms = [Fraction(room_of(node)) for node in nodes]
    for stages in sorted(all_stages, key=lambda stages: (stages.accelerator_type is None, -stages.size)):
        left = stages.count
        for index in sorted(range(len(nodes)), key=rooms.__getitem__):
            if nodes[index].has(stages.accelerator_type):
                placed = min(left, rooms[index] // stages.size)
                rooms[index] -= placed * stages.size
                left -= placed
        if left:
            return False
    return True


def cpu_dtype(settings: Settings, config: ModelConfig, nodes: list[Node], replicas: Replicas) -> str | None:
    """`auto` is float32, which is exact and the faster on most CPUs, unless only bfloat16 fits. None: nothing does."""
    candidates = list(_DTYPE_BYTES) if settings.dtype == "auto" else [settings.dtype]
    for dtype in candidates:
        weight_bytes = config.weight_bytes(_DTYPE_BYTES[dtype])
        all_stages = [
            _Stages(count * pool.pipeline_parallel_size, Fraction(weight_bytes, pool.pipeline_parallel_size))
            for pool, count in _pools(settings, replicas)
        ]
        if _fit(all_stages, nodes, lambda node: int(node.memory_bytes * _HOST_MEMORY_SHARE)):
            return dtype
    return None


def _on_cpu(settings: Settings, config: ModelConfig, nodes: list[Node], replicas: Replicas) -> Settings:
    if dtype := cpu_dtype(settings, config, nodes, replicas):
        return settings.model_copy(update={"device": "cpu", "dtype": dtype})
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    weight_bytes = config.weight_bytes(_DTYPE_BYTES[dtype])
    count = sum(pool.num_replicas for pool in _pools(settings, replicas))
    memory_gib = sum(node.memory_bytes for node in nodes) / 2**30
    raise DeploymentError(
        f"The model does not fit on the CPU: {count} x {weight_bytes / 2**30:.0f} GiB of weights in {dtype}, "
        f"and the cluster has {memory_gib:.0f} GiB of memory. It needs GPUs, or fewer replicas (mode: colocated)."
    )
