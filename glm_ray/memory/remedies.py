"""For a memory plan that doesn't fit: settings that would. Each one that is named has been planned. No torch."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.memory.sizing import GIB, MIB, Footprint, Memory, MemoryPlan, make_plans, page_size

Change = dict[str, Any]
_SIZE_KEYS = ("max_prefill_tokens", "max_total_tokens", "max_model_len", "max_num_seqs", "max_state_checkpoints")
_FOOTPRINT_KEYS = ("tensor_parallel_size", "kv_cache_dtype", "speculative_tokens")
_ROW_STEP = 64
_FRACTIONS = [percent / 100 for percent in range(1, 99)]


def show_bytes(count: int) -> str:
    return f"{count / GIB:,.2f} GiB" if abs(count) >= GIB else f"{-(-count // MIB):,} MiB"


def cramped(settings: Settings, footprint: Footprint, plans: dict[Role, MemoryPlan]) -> str | None:
    """A warning, if `auto` had to make a GPU's sizes so small that the deployment may be of no use."""
    context = min(plan.limits.max_model_len for plan in plans.values())
    slots = min(plan.limits.max_num_seqs for plan in plans.values())
    is_short = not (settings.max_model_len or settings.max_total_tokens) and context < min(
        32768, footprint.max_positions
    )
    if settings.device == "cuda" and (is_short or (not settings.max_num_seqs and slots < 16)):
        return f"but only with a context of {context:,} tokens and {slots} request{'s' * (slots > 1)} at once"
    return None


def refusal(
    settings: Settings, footprint: Footprint, memory: Memory, measure: Callable[[Settings], Footprint]
) -> DeploymentError:
    """`measure` is for the settings that change the footprint."""
    plans = make_plans(settings, footprint, memory)
    role, plan = max(plans.items(), key=lambda entry: entry[1].planned_bytes)
    found = f", with {show_bytes(memory.unplanned_bytes)} that other processes use" * bool(memory.unplanned_bytes)
    problem = (
        f"The memory plan is {show_bytes(plan.planned_bytes - plan.budget_bytes)} short: each {role} shard needs "
        f"{show_bytes(plan.planned_bytes)} ({show_bytes(footprint.weight_bytes)} of weights{found}), "
        f"and its budget is {show_bytes(plan.budget_bytes)}."
    )
    search = _Search(settings, footprint, memory, measure)
    remedies = [
        ", ".join(f"{key}: {'auto' if value is None else value}" for key, value in change.items())
        + (f" ({caveat})" if (caveat := cramped(*search.planned(change))) else "")
        for change in search.remedies()
    ]
    if not remedies:
        larger = "larger GPUs" if settings.device == "cuda" else "a host with more memory"
        return DeploymentError(f"{problem} No setting makes it fit: it needs a smaller checkpoint, or {larger}.")
    return DeploymentError(f"{problem} It fits with {'; or with '.join(remedies)}.")


class _Search:
    def __init__(
        self, settings: Settings, footprint: Footprint, memory: Memory, measure: Callable[[Settings], Footprint]
    ) -> None:
        self._settings, self._memory = settings, memory

        @cache
        def measured(*values: Any) -> Footprint:
            changed = settings.model_copy(update=dict(zip(_FOOTPRINT_KEYS, values, strict=True)))
            return footprint if changed == settings else measure(changed)

        self._footprint = measured

    def remedies(self) -> list[Change]:
        """Single changes if any will do, and otherwise the same with every size on `auto`."""
        sizes = {key: None for key in _SIZE_KEYS if getattr(self._settings, key)}
        if singles := [*self._smaller_sizes(), *self._more_room({})]:
            return singles
        return [sizes] if self._fits(sizes) else list(self._more_room(sizes))

    def planned(self, change: Change) -> tuple[Settings, Footprint, dict[Role, MemoryPlan]]:
        settings = self._settings.model_copy(update=change)
        footprint = self._footprint(*(getattr(settings, key) for key in _FOOTPRINT_KEYS))
        return settings, footprint, make_plans(settings, footprint, self._memory)

    def _fits(self, change: Change) -> bool:
        *_, plans = self.planned(change)
        return all(plan.fits for plan in plans.values())

    def _smaller_sizes(self) -> Iterator[Change]:
        settings, tokens_per_page = self._settings, page_size(self._settings)

        def pool(tokens: int) -> Change:
            return {key: tokens for key in _SIZE_KEYS[1:3] if (getattr(settings, key) or 0) > tokens}

        searches: list[tuple[int | None, int, Callable[[int], Change]]] = [
            (settings.max_prefill_tokens, _ROW_STEP, lambda rows: {"max_prefill_tokens": rows}),
            (settings.max_total_tokens or settings.max_model_len, tokens_per_page, pool),
            (settings.max_num_seqs, 1, lambda slots: {"max_num_seqs": slots}),
            (settings.max_state_checkpoints, 1, lambda blocks: {"max_state_checkpoints": blocks}),
        ]
        for given, step, change in searches:
            yield from self._first_that_fits(range(step, min(given or 0, 2**40), step)[::-1], change)

    def _more_room(self, beside: Change) -> Iterator[Change]:
        settings = self._settings
        ladders: dict[str, list[Any]] = {"kv_cache_dtype": ["fp8"] * (settings.kv_cache_dtype != "fp8")}
        ladders["speculative_tokens"] = [0] * (settings.speculative_tokens > 0)
        if settings.device == "cuda":
            ladders["gpu_memory_fraction"] = [each for each in _FRACTIONS if each > settings.gpu_memory_fraction]
            ladders["tensor_parallel_size"] = [size for size in (2, 4, 8) if size > settings.tensor_parallel_size]
            ladders["shards_per_gpu"] = list(range(settings.shards_per_gpu - 1, 0, -1))
        for key, values in ladders.items():
            changes = ({key: value} | beside for value in values)
            if change := next(filter(self._fits, changes), None):
                yield change

    def _first_that_fits(self, values: range, change: Callable[[int], Change]) -> Iterator[Change]:
        index = bisect_left(values, True, key=lambda value: self._fits(change(value)))
        if index < len(values):
            yield change(values[index])
