"""For a memory plan that doesn't fit: settings that would. Each one that is named has been planned. No torch."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from glm_ray.config.hardware import Node, gpu_shortage, gpus_needed
from glm_ray.config.settings import MAX_STAGES, POOL_KEYS, TENSOR_PARALLEL_SIZES, Role, Settings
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
    make_plan,
    page_size,
)

Change = dict[str, Any]  # new values by setting; None stands for auto

_KV_POOL_KEYS = ("max_total_tokens", "max_model_len")
_PLACED_KEYS = {"tensor_parallel_size", "pipeline_parallel_size", "shards_per_gpu"}
_SIZE_KEYS = ("max_prefill_tokens", *_KV_POOL_KEYS, "max_num_seqs", "max_state_checkpoints")
_CHUNK_STEP_TOKENS = 64
_MAX_SEARCHED_SIZE = 2**40  # a setting may be any integer, but the length of a range must fit a machine word
_FRACTIONS = [percent / 100 for percent in range(1, 99)]
_MAX_TRIED_STAGE_COUNTS = 3  # each is a profile run
_USEFUL_CONTEXT_TOKENS, _USEFUL_SLOTS = 32768, 16


class Placing(NamedTuple):
    """The hosts that a deployment has, its replicas, and the pool that gets the advice."""

    settings: Settings  # the deployment's
    nodes: list[Node]
    replicas: Mapping[Role, int]
    role: Role

    @classmethod
    def on_one_host(cls, settings: Settings, num_gpus: int, role: Role = "decode") -> "Placing":
        """For a shard, which knows of no other host than the GPUs that it sees, and those that its stages must be on.

        It has one replica of each pool whose settings it knows.
        """
        num_hosts = cdiv(gpus_needed(settings, 1), num_gpus) if settings.pipeline_parallel_size > 1 and num_gpus else 1
        nodes = [Node(num_gpus, memory_bytes=0)] * num_hosts
        return cls(settings, nodes, dict.fromkeys(settings.roles_like(role), 1), role)

    def placed(self, change: Change) -> Change | None:
        """The change, in one pool if the GPUs are then too few for two like ones. None if they are too few anyway."""
        roles = self.settings.roles_like(self.role)
        changed = self.settings.model_copy(update={role: getattr(self.settings, role) | change for role in roles})
        if not change.keys() & _PLACED_KEYS or not gpu_shortage(changed, self.nodes, self.replicas):
            return change
        has_one_of_each = len(roles) == 2 and self.replicas == dict.fromkeys(roles, 1)
        if has_one_of_each and not gpu_shortage(changed, self.nodes, {"decode": 1}):
            return change | {"mode": "colocated"}
        return None


def stage_counts(weight_bytes: int, stage_budget_bytes: int, least: int = 2) -> Iterator[int]:
    """The first few numbers of stages whose budgets would together hold the weights."""
    counts = (count for count in range(least, MAX_STAGES + 1) if weight_bytes <= count * stage_budget_bytes)
    return islice(counts, _MAX_TRIED_STAGE_COUNTS)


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


def check_host_cache(
    settings: Settings, footprint: Footprint, host: HostMemory, num_stages: int = 1, other_pool_gib: float = 0
) -> None:
    """Refuses a size that could never be of use, or never be had. What is free just now only delays the pinning.

    So many stages with these settings are known to share the host, with each other and with `other_pool_gib`.
    """
    if not (gib := settings.host_cache_gib):
        return
    stage_gib = gib / settings.pipeline_parallel_size
    least_bytes = (1 + host_pages_per_checkpoint(settings, footprint)) * footprint.host_page_bytes
    if stage_gib * GIB < least_bytes:
        raise DeploymentError(
            f"host_cache_gib is {gib:g}, but even a prefix of one page takes "
            f"{least_bytes * settings.pipeline_parallel_size / GIB:.2g} GiB. Raise it, or set it to 0 or to auto."
        )
    if (num_stages * stage_gib + other_pool_gib) * GIB > host.most_spare_bytes:
        each = f" for each of {num_stages} replicas" if num_stages > 1 else ""
        if settings.pipeline_parallel_size > 1:
            each = f", or {num_stages * stage_gib:g} for the stages on one host"
        each += f", beside the other pool's {other_pool_gib:g}" if other_pool_gib else ""
        raise DeploymentError(
            f"host_cache_gib is {gib:g}{each}, but the host or its container has {show_bytes(host.total_bytes)} in "
            f"all, and can spare {show_bytes(host.spare_bytes)} now. Lower it, or set it to auto."
        )


def refusal(
    settings: Settings, footprint: Footprint, memory: Memory, measure: Measure, placing: Placing
) -> DeploymentError:
    """The error for a pool's settings that don't fit. `measure` gives the footprint under other settings.

    It names no setting for which the GPUs of `placing` are too few.
    """
    search = _RemedySearch(settings, placing.role, footprint, memory, measure)
    plans = search.plans(settings)
    role = max(plans, key=lambda role: plans[role].planned_bytes)
    plan = plans[role]
    largest_items = f"{show_bytes(plan.items['weights'])} of weights"
    if memory.unplanned_bytes:
        largest_items += f", with {show_bytes(memory.unplanned_bytes)} that other processes use"
    problem = (
        f"The memory plan is {show_bytes(plan.planned_bytes - plan.budget_bytes)} short: each {role} shard needs "
        f"{show_bytes(plan.planned_bytes)} ({largest_items}), and its budget is {show_bytes(plan.budget_bytes)}."
    )
    if remedies := [search.describe(change) for change in search.remedies(placing)]:
        return DeploymentError(f"{problem} It fits with {'; or with '.join(remedies)}.")
    if layouts := [settings.model_copy(update=change) for change in search.remedies(placing=None)]:
        least = min(layouts, key=lambda layout: gpus_needed(layout, 1))
        where = "on one host for each replica"
        if least.pipeline_parallel_size > 1:
            where = f"for each replica, in {least.pipeline_parallel_size} stages of one host each"
        return DeploymentError(
            f"{problem} No setting makes it fit on these GPUs: it needs {gpus_needed(least, 1)} of them {where}, "
            "a smaller checkpoint, or larger GPUs."
        )
    larger = "larger GPUs" if settings.device == "cuda" else "a host with more memory"
    return DeploymentError(f"{problem} No setting makes it fit: it needs a smaller checkpoint, or {larger}.")


class _RemedySearch:
    def __init__(self, settings: Settings, role: Role, footprint: Footprint, memory: Memory, measure: Measure) -> None:
        profiles = Profiles(measure)
        profiles.add(settings, footprint)
        self._settings, self._role, self._memory, self._footprint = settings, role, memory, profiles.footprint

    def remedies(self, placing: Placing | None) -> list[Change]:
        """Single changes if any will do. Otherwise every size goes back to `auto`, with one more change if need be."""
        if single_changes := [*self._smaller_sizes(), *self._more_room(placing, together_with={})]:
            return single_changes
        auto_sizes = {key: None for key in _SIZE_KEYS if getattr(self._settings, key)}
        if self._fits(auto_sizes):
            return [auto_sizes]
        return list(self._more_room(placing, together_with=auto_sizes))

    def describe(self, change: Change) -> str:
        words = {self._path(key): "auto" if value is None else str(value).lower() for key, value in change.items()}
        text = ", ".join(f"{path}: {word}" for path, word in words.items())
        settings = self._settings.model_copy(update=change)
        notes = ["which changes results slightly"] if "kv_cache_dtype" in change else []
        if "language_model_only" in change:
            notes.append("which refuses images")
        plans = self.plans(settings)
        if caveat := cramped(settings, self._footprint(settings), plans):
            notes.append(caveat)
        elif self._settings.max_model_len and not settings.max_model_len:
            notes.append(f"for a context of {min(plan.limits.max_model_len for plan in plans.values()):,} tokens")
        return f"{text} ({', '.join(notes)})" if notes else text

    def plans(self, settings: Settings) -> dict[Role, MemoryPlan]:
        footprint = self._footprint(settings)
        return {role: make_plan(settings, role, footprint, self._memory) for role in settings.roles_like(self._role)}

    def _path(self, key: str) -> str:
        """Where it must be written to change this pool, and no unlike one."""
        own_keys = POOL_KEYS if self._settings.has_unlike_pools else getattr(self._settings, self._role)
        return f"{self._role}.{key}" if key in own_keys else key

    @property
    def _replica_weight_bytes(self) -> int:
        return (
            self._footprint(self._settings).in_pool(self._settings, self._role).weight_bytes * self._settings.num_ranks
        )

    def _fits(self, change: Change) -> bool:
        try:
            return all(plan.fits for plan in self.plans(self._settings.model_copy(update=change)).values())
        except DeploymentError:  # the model can't be divided so
            return False

    def _smaller_sizes(self) -> Iterator[Change]:
        """For each size that the operator has set, the largest value that fits."""
        yield from self._largest_that_fits(("max_prefill_tokens",), _CHUNK_STEP_TOKENS)
        yield from self._largest_that_fits(_KV_POOL_KEYS, page_size(self._settings))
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
            candidates[-1] += self._more_stages(placing)
            if self._footprint(settings).is_latent:
                add("context_parallel_size", (size for size in TENSOR_PARALLEL_SIZES if dividing < size <= ranks))
            add("shards_per_gpu", range(settings.shards_per_gpu - 1, 0, -1))
        for changes in candidates:
            whole = (change | together_with for change in changes)
            placed = filter(None, map(placing.placed, whole)) if placing else whole
            if change := next(filter(self._fits, placed), None):
                yield change

    def _more_stages(self, placing: Placing | None) -> list[Change]:
        """Stages that are as wide as a host allows, since each further one delays every token."""
        settings = self._settings
        widths = [size for size in TENSOR_PARALLEL_SIZES if size >= settings.tensor_parallel_size]
        for ranks in reversed(widths):
            wider = {"tensor_parallel_size": ranks} if ranks > settings.tensor_parallel_size else {}
            budget_bytes = ranks * self._memory.budget_bytes(settings)
            counts = stage_counts(self._replica_weight_bytes, budget_bytes, settings.pipeline_parallel_size + 1)
            changes = [wider | {"pipeline_parallel_size": count} for count in counts]
            if changes and (not placing or placing.placed(changes[0])):
                return changes
        return []
