"""For a memory plan that doesn't fit: settings that would. Each one that is named has been planned. No torch."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from glm_ray.config.hardware import Node, gpus_needed, max_replicas
from glm_ray.config.settings import TENSOR_PARALLEL_SIZES, Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.integers import cdiv
from glm_ray.memory.host import HostMemory
from glm_ray.memory.profiles import Measure, Profiles
from glm_ray.memory.sizing import (
    GIB,
    MIB,
    Footprint,
    Memory,
    MemoryPlan,
    host_pages_per_checkpoint,
    make_plans,
    page_size,
)

Change = dict[str, Any]  # new values by setting; None stands for auto

_POOL_KEYS = ("max_total_tokens", "max_model_len")
_SIZE_KEYS = ("max_prefill_tokens", *_POOL_KEYS, "max_num_seqs", "max_state_checkpoints")
_CHUNK_STEP_TOKENS = 64
_MAX_SEARCHED_SIZE = 2**40  # a setting may be any integer, but the length of a range must fit a machine word
_FRACTIONS = [percent / 100 for percent in range(1, 99)]
_USEFUL_CONTEXT_TOKENS, _USEFUL_SLOTS = 32768, 16


class Placing(NamedTuple):
    """The hosts that a deployment has, and its replicas in both pools."""

    nodes: list[Node]
    replicas: int

    @classmethod
    def on_one_host(cls, settings: Settings, num_gpus: int) -> "Placing":
        """For a shard, which knows of no other host: one replica of each pool, on the GPUs that it sees."""
        return cls([Node(num_gpus, memory_bytes=0)], len(settings.roles))


def show_bytes(count: int) -> str:
    return f"{count / GIB:,.2f} GiB" if abs(count) >= GIB else f"{cdiv(count, MIB):,} MiB"


def cramped(settings: Settings, footprint: Footprint, plans: dict[Role, MemoryPlan]) -> str | None:
    """A warning, if `auto` had to make a GPU's sizes so small that the deployment may be of no use."""
    context_tokens = min(plan.limits.max_model_len for plan in plans.values())
    num_slots = min(plan.limits.max_num_seqs for plan in plans.values())
    is_context_auto = not (settings.max_model_len or settings.max_total_tokens)
    has_short_context = is_context_auto and context_tokens < min(_USEFUL_CONTEXT_TOKENS, footprint.max_positions)
    has_few_slots = not settings.max_num_seqs and num_slots < _USEFUL_SLOTS
    if settings.device == "cuda" and (has_short_context or has_few_slots):
        requests = "request" if num_slots == 1 else "requests"
        return f"but only with a context of {context_tokens:,} tokens and {num_slots} {requests} at once"
    return None


def check_host_cache(settings: Settings, footprint: Footprint, host: HostMemory, replicas: int = 1) -> None:
    """Refuses a size that could never be of use, or never be had. What is free just now only delays the pinning.

    `replicas` are known to share the host.
    """
    if not (gib := settings.host_cache_gib):
        return
    least_bytes = (1 + host_pages_per_checkpoint(settings, footprint)) * footprint.host_page_bytes
    if gib * GIB < least_bytes:
        raise DeploymentError(
            f"host_cache_gib is {gib:g}, but even a prefix of one page takes {least_bytes / GIB:.2g} GiB. "
            "Raise it, or set it to 0 or to auto."
        )
    if replicas * gib * GIB > host.most_spare_bytes:
        each = f" for each of {replicas} replicas" if replicas > 1 else ""
        raise DeploymentError(
            f"host_cache_gib is {gib:g}{each}, but the host or its container has {show_bytes(host.total_bytes)} in "
            f"all, and can spare {show_bytes(host.spare_bytes)} now. Lower it, or set it to auto."
        )


def refusal(
    settings: Settings, footprint: Footprint, memory: Memory, measure: Measure, placing: Placing
) -> DeploymentError:
    """The error for settings that don't fit. `measure` gives the footprint under other settings.

    It names no setting for which the GPUs of `placing` are too few.
    """
    plans = make_plans(settings, footprint, memory)
    role = max(plans, key=lambda role: plans[role].planned_bytes)
    plan = plans[role]
    largest_items = f"{show_bytes(plan.items['weights'])} of weights"
    if memory.unplanned_bytes:
        largest_items += f", with {show_bytes(memory.unplanned_bytes)} that other processes use"
    problem = (
        f"The memory plan is {show_bytes(plan.planned_bytes - plan.budget_bytes)} short: each {role} shard needs "
        f"{show_bytes(plan.planned_bytes)} ({largest_items}), and its budget is {show_bytes(plan.budget_bytes)}."
    )
    search = _RemedySearch(settings, footprint, memory, measure)
    if remedies := [search.describe(change) for change in search.remedies(placing)]:
        return DeploymentError(f"{problem} It fits with {'; or with '.join(remedies)}.")
    if counts := [gpus_needed(settings.model_copy(update=change), 1) for change in search.remedies(placing=None)]:
        return DeploymentError(
            f"{problem} No setting makes it fit on these GPUs: it needs {min(counts)} of them on one host for each "
            "replica, a smaller checkpoint, or larger GPUs."
        )
    larger = "larger GPUs" if settings.device == "cuda" else "a host with more memory"
    return DeploymentError(f"{problem} No setting makes it fit: it needs a smaller checkpoint, or {larger}.")


class _RemedySearch:
    def __init__(self, settings: Settings, footprint: Footprint, memory: Memory, measure: Measure) -> None:
        profiles = Profiles(measure)
        profiles.add(settings, footprint)
        self._settings, self._memory, self._footprint = settings, memory, profiles.footprint

    def remedies(self, placing: Placing | None) -> list[Change]:
        """Single changes if any will do. Otherwise every size goes back to `auto`, with one more change if need be."""
        if single_changes := [*self._smaller_sizes(), *self._more_room(placing, together_with={})]:
            return single_changes
        auto_sizes = {key: None for key in _SIZE_KEYS if getattr(self._settings, key)}
        if self._fits(auto_sizes):
            return [auto_sizes]
        return list(self._more_room(placing, together_with=auto_sizes))

    def describe(self, change: Change) -> str:
        text = ", ".join(f"{key}: {'auto' if value is None else str(value).lower()}" for key, value in change.items())
        settings = self._settings.model_copy(update=change)
        notes = ["which changes results slightly"] if "kv_cache_dtype" in change else []
        if "language_model_only" in change:
            notes.append("which refuses images")
        plans = self._plans(settings)
        if caveat := cramped(settings, self._footprint(settings), plans):
            notes.append(caveat)
        elif self._settings.max_model_len and not settings.max_model_len:
            notes.append(f"for a context of {min(plan.limits.max_model_len for plan in plans.values()):,} tokens")
        return f"{text} ({', '.join(notes)})" if notes else text

    def _plans(self, settings: Settings) -> dict[Role, MemoryPlan]:
        return make_plans(settings, self._footprint(settings), self._memory)

    def _fits(self, change: Change) -> bool:
        return all(plan.fits for plan in self._plans(self._settings.model_copy(update=change)).values())

    def _smaller_sizes(self) -> Iterator[Change]:
        """For each size that the operator has set, the largest value that fits."""
        yield from self._largest_that_fits(("max_prefill_tokens",), _CHUNK_STEP_TOKENS)
        yield from self._largest_that_fits(_POOL_KEYS, page_size(self._settings))
        yield from self._largest_that_fits(("max_num_seqs",), 1)
        yield from self._largest_that_fits(("max_state_checkpoints",), 1)

    def _largest_that_fits(self, keys: tuple[str, ...], step: int) -> Iterator[Change]:
        """Caps those of `keys` that are set at one multiple of `step`, which is below the first one's value."""
        current = {key: value for key in keys if (value := getattr(self._settings, key))}
        if not current:
            return

        def capped_at(cap: int) -> Change:
            return {key: cap for key, value in current.items() if value > cap}

        first_value = next(iter(current.values()))
        descending = range(step, min(first_value, _MAX_SEARCHED_SIZE), step)[::-1]
        index = bisect_left(descending, True, key=lambda cap: self._fits(capped_at(cap)))
        if index < len(descending):
            yield capped_at(descending[index])

    def _more_room(self, placing: Placing | None, together_with: Change) -> Iterator[Change]:
        """For each setting that frees or adds memory, the mildest value that fits."""
        settings = self._settings
        candidates: list[list[Change]] = []  # for each setting, the mildest first

        def add(key: str, values: Iterable[Any]) -> None:
            candidates.append([{key: value} for value in values])

        if settings.kv_cache_dtype != "fp8" and self._footprint(settings).has_fp8:
            add("kv_cache_dtype", ["fp8"])
        if settings.speculative_tokens:
            add("speculative_tokens", [0])
        if self._footprint(settings).tower.weight_bytes:
            add("language_model_only", [True])
        if settings.device == "cuda":
            ranks, dividing = settings.tensor_parallel_size, settings.context_parallel_size or 1
            more_ranks = [size for size in TENSOR_PARALLEL_SIZES if size > ranks]
            add("gpu_memory_fraction", (value for value in _FRACTIONS if value > settings.gpu_memory_fraction))
            add("tensor_parallel_size", more_ranks)
            if self._footprint(settings).is_latent:
                candidates[-1] += [{"tensor_parallel_size": size, "context_parallel_size": size} for size in more_ranks]
                add("context_parallel_size", (size for size in TENSOR_PARALLEL_SIZES if dividing < size <= ranks))
            add("shards_per_gpu", range(settings.shards_per_gpu - 1, 0, -1))
        for changes in candidates:
            placed = filter(None, (self._placed(change | together_with, placing) for change in changes))
            if change := next(filter(self._fits, placed), None):
                yield change

    def _placed(self, change: Change, placing: Placing | None) -> Change | None:
        """The change, in one pool if the GPUs are then too few for two. None if they are too few anyway."""
        if not placing or not change.keys() & {"tensor_parallel_size", "shards_per_gpu"}:
            return change
        room = max_replicas(self._settings.model_copy(update=change), placing.nodes)
        if room >= placing.replicas:
            return change
        has_one_of_each = self._settings.mode == "disaggregated" and placing.replicas == len(self._settings.roles)
        return change | {"mode": "colocated"} if room and has_one_of_each else None
