"""Settles `device` and `dtype` against a cluster, before anything is loaded. No Ray, no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.parallel import context_parallel_sizes
from glm_ray.config.settings import DEMO, Settings
from glm_ray.errors import DeploymentError
from glm_ray.integers import cdiv

_DTYPE_BYTES = {"float32": 4, "bfloat16": 2}
_HOST_MEMORY_SHARE = 0.8  # the rest is for KV, the processes themselves and the system
_WAYS_TO_FIT = (
    "lower tensor_parallel_size or num_replicas, use mode: colocated, let shards share a GPU with shards_per_gpu, "
    "or set device: cpu"
)

# local: one machine, started by the program that uses it. manual: `ray start`, so workers may join.
# managed: KubeRay or Ray's autoscaler starts the workers, after the head.
ClusterKind = Literal["local", "manual", "managed"]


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

    @classmethod
    def of(cls, resources: dict[str, float]) -> "Node":
        """From the resources of a Ray node."""
        memory_bytes = resources.get("memory", 0) + resources.get("object_store_memory", 0)
        return cls(int(resources.get("GPU", 0)), int(memory_bytes))


def resolve(
    settings: Settings,
    config: ModelConfig,
    nodes: list[Node],
    replicas: int,
    notify: Callable[[str], None],
    cluster: ClusterKind = "local",
) -> Settings:
    """`replicas` counts both pools. Too few GPUs are an error only where no more can come.

    Elsewhere the replicas' placement groups stay pending, which is the demand that Ray's autoscaler acts on.
    """
    _check_lengths(settings, config)
    settings.uses_draft_layer(config)
    context_parallel_sizes(settings, config)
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


def max_replicas(settings: Settings, nodes: list[Node]) -> int:
    """Each replica lies on one host."""
    return sum(node.gpus * settings.shards_per_gpu // settings.tensor_parallel_size for node in nodes)


def gpus_needed(settings: Settings, replicas: int) -> int:
    return cdiv(replicas * settings.tensor_parallel_size, settings.shards_per_gpu)


def gpu_shortage(settings: Settings, nodes: list[Node], replicas: int) -> str | None:
    if max_replicas(settings, nodes) >= replicas:
        return None
    shards, needed = settings.tensor_parallel_size, gpus_needed(settings, replicas)
    gpus = [node.gpus for node in nodes if node.gpus]
    spread = f" ({' + '.join(map(str, gpus))} on different hosts)" if len(gpus) > 1 else ""
    return (
        f"This deployment needs {needed} {'GPU' if needed == 1 else 'GPUs'} ({replicas} x {shards} shards, "
        f"each replica on one host), and the cluster has {sum(gpus)}{spread}."
    )


def cpu_dtype(settings: Settings, config: ModelConfig, nodes: list[Node], replicas: int) -> str | None:
    """`auto` is float32, which is exact and the faster on most CPUs, unless only bfloat16 fits. None: nothing does."""
    candidates = list(_DTYPE_BYTES) if settings.dtype == "auto" else [settings.dtype]
    for dtype in candidates:
        weight_bytes = config.weight_bytes(_DTYPE_BYTES[dtype])
        if sum(node.memory_bytes * _HOST_MEMORY_SHARE // weight_bytes for node in nodes) >= replicas:
            return dtype
    return None


def _on_cpu(settings: Settings, config: ModelConfig, nodes: list[Node], replicas: int) -> Settings:
    if dtype := cpu_dtype(settings, config, nodes, replicas):
        return settings.model_copy(update={"device": "cpu", "dtype": dtype})
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    weight_bytes = config.weight_bytes(_DTYPE_BYTES[dtype])
    memory_gib = sum(node.memory_bytes for node in nodes) / 2**30
    raise DeploymentError(
        f"The model does not fit on the CPU: {replicas} x {weight_bytes / 2**30:.0f} GiB of weights in {dtype}, "
        f"and the cluster has {memory_gib:.0f} GiB of memory. It needs GPUs, or fewer replicas (mode: colocated)."
    )
