"""Cuts a model's layers into the stages of a pipeline. No torch."""

from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError

_BF16_BYTES = 2


class Stage(NamedTuple):
    """The first also holds the embedding and any vision tower, and the last the output head and any draft layer."""

    layers: range
    is_first: bool = True
    is_last: bool = True


def cut_into_stages(settings: Settings, config: ModelConfig) -> list[Stage]:
    """In the order in which a step passes them. The largest has as few bytes of weights as the allowed cuts permit."""
    num_stages, num_layers = settings.pipeline_parallel_size, config.num_hidden_layers
    if num_stages == 1:
        return [Stage(range(num_layers))]
    starts = _allowed_starts(config)
    if num_stages > len(starts):
        raise DeploymentError(
            f"pipeline_parallel_size is {num_stages}, but this model's {num_layers} layers make at most {len(starts)} "
            "stages: each needs a layer with a KV cache, and layers that share a top-k selection stay together."
        )
    bytes_before = list(accumulate(_bytes_by_layer(settings, config), initial=0))

    @cache
    def best(start: int, count: int) -> tuple[list[int], list[int]]:
        """For the layers from `start` on, in so many stages: their bytes, largest first, and their starts."""
        if count == 1:
            return [bytes_before[num_layers] - bytes_before[start]], [start]
        choices = []
        for stop in starts[starts.index(start) + 1 : len(starts) - count + 2]:
            sizes, later_starts = best(stop, count - 1)
            sizes = sorted([bytes_before[stop] - bytes_before[start], *sizes], reverse=True)
            choices.append((sizes, [start, *later_starts]))
        return min(choices)

    edges = pairwise([*best(0, num_stages)[1], num_layers])
    return [Stage(range(start, stop), start == 0, stop == num_layers) for start, stop in edges]


def max_stages(config: ModelConfig) -> int:
    return len(_allowed_starts(config))


def _allowed_starts(config: ModelConfig) -> list[int]:
    """Layer 0, and each layer right after one with pages, if the next with pages needs nothing of that one's."""
    paged = [layer for layer in range(config.num_hidden_layers) if config.has_pages(layer)]
    return [0] + [before + 1 for before, after in pairwise(paged) if not config.shares_selection(after)]


def _bytes_by_layer(settings: Settings, config: ModelConfig) -> list[int]:
    """The first and the last layer count with what their stage holds besides."""
    sizes = [config.layer_bytes(layer, _BF16_BYTES) for layer in range(config.num_hidden_layers)]
    table_bytes = config.vocab_size * config.hidden_size * _BF16_BYTES
    sizes[0] += table_bytes
    sizes[-1] += table_bytes
    if settings.uses_draft_layer(config):  # which reads the embedding too
        sizes[-1] += config.layer_bytes(config.num_hidden_layers, _BF16_BYTES) + table_bytes
    return sizes
