"""Keeps the results of profile runs, which take seconds each. No torch."""

from collections.abc import Callable
from typing import Any

from glm_ray.config.settings import Settings
from glm_ray.memory.sizing import Footprint

Measure = Callable[[Settings], Footprint]

# Of the settings that a search for a plan varies, these need a new profile run.
_KEYS = (
    "device",
    "dtype",
    "tensor_parallel_size",
    "context_parallel_size",
    "pipeline_parallel_size",
    "kv_cache_dtype",
    "speculative_tokens",
    "language_model_only",
)


def footprint_key(settings: Settings) -> tuple[Any, ...]:
    return tuple(getattr(settings, key) for key in _KEYS)


class Profiles:
    """The footprints of one model on one kind of GPU."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._footprints: dict[tuple[Any, ...], Footprint] = {}

    def add(self, settings: Settings, footprint: Footprint) -> None:
        self._footprints[footprint_key(settings)] = footprint

    def footprint(self, settings: Settings) -> Footprint:
        if footprint_key(settings) not in self._footprints:
            self.add(settings, self._measure(settings))
        return self._footprints[footprint_key(settings)]
