"""Settles `device` and `dtype` against a cluster, before anything is loaded. No Ray, no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from glm_ray.errors import DeploymentError
from glm_ray.models.config import ModelConfig
from glm_ray.settings import DEMO, Settings

_DTYPE_BYTES = {"float32": 4, "bfloat16": 2}
_HOST_MEMORY_SHARE = 0.8  # the rest is for KV, the processes themselves and the system


@dataclass(frozen=True)
class Node:
    gpus: int
    memory_bytes: int

    @classmethod
    def of(cls, resources: dict[str, float]) -> "Node":
        """From a Ray node's."""
        memory_bytes = resources.get("memory", 0) + resources.get("object_store_memory", 0)
        return cls(int(resources.get("GPU", 0)), int(memory_bytes))


def resolve(
    settings: Settings, config: ModelConfig, nodes: list[Node], replicas: int, notify: Callable[[str], None]
) -> Settings:
    """`replicas` counts both pools. Ray would leave a deployment that doesn't fit pending for ever."""
    _check_lengths(settings, config)
    config.check_drafts(settings.speculative_tokens)
    if settings.device == "cpu" or (settings.device == "auto" and not any(node.gpus for node in nodes)):
        return _on_cpu(settings, config, nodes, replicas)
    if shortage := gpu_shortage(settings, nodes, replicas):
        if settings.model != DEMO or settings.device == "cuda":
            raise DeploymentError(
                f"{shortage} Lower tensor_parallel_size or num_replicas, use mode: colocated, "
                "let shards share a card with shards_per_gpu, or set device: cpu."
            )
        notify(f"{shortage} The demo runs on the CPU instead.")
        return _on_cpu(settings, config, nodes, replicas)
    if settings.dtype == "float32":
        raise DeploymentError("dtype: float32 is for exact comparisons on CPU. Set device: cpu, or dtype: auto.")
    return settings.model_copy(update={"device": "cuda", "dtype": "bfloat16"})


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


def gpu_shortage(settings: Settings, nodes: list[Node], replicas: int) -> str | None:
    shards, per_gpu = settings.tensor_parallel_size, settings.shards_per_gpu
    if sum(node.gpus * per_gpu // shards for node in nodes) >= replicas:
        return None
    needed, cards = -(-replicas * shards // per_gpu), [node.gpus for node in nodes if node.gpus]
    spread = f" ({' + '.join(map(str, cards))} on different hosts)" if len(cards) > 1 else ""
    return (
        f"This deployment needs {needed} GPU{'s' * (needed > 1)} ({replicas} x {shards} shards, each replica on "
        f"one host), and the cluster has {sum(cards)}{spread}."
    )


def cpu_dtype(settings: Settings, config: ModelConfig, nodes: list[Node], replicas: int) -> str | None:
    """`auto` is float32, which is exact and the faster on most CPUs, unless only bfloat16 fits. None: nothing does."""
    for dtype in _DTYPE_BYTES if settings.dtype == "auto" else [settings.dtype]:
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
