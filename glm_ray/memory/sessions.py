"""How many sessions of one length a deployment's memory holds, if they share no prefix. No torch."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from glm_ray.config.settings import Role
from glm_ray.integers import cdiv
from glm_ray.ipc.admission import Limits

TIP_SPACING = 2  # the host cache keeps an earlier turn's state after pages of at least so many times its size
_LATEST_STATES = 2  # those at the ends of a session's last prompt and of its reply
_RESUMABLE_FRACTION = 0.75  # of a GPU's state checkpoints, which are each some conversation's latest

Limit = Literal["max_total_tokens", "max_num_seqs", "max_state_checkpoints", "host_cache_gib", "prefix_cache"]


class Sessions(NamedTuple):
    """Each limit is the setting that bounds that count."""

    running: int = 0  # with a request under way
    cached: int = 0  # whose next turn finds its history
    running_limit: Limit | None = None
    cached_limit: Limit | None = None


def count_sessions(
    context_tokens: int, pools: Mapping[Role, Limits], replicas: Mapping[Role, int], with_host_cache: bool
) -> Sessions:
    """A request spends most of its time in decode, and finds its prefix in the pool that takes prompts."""
    if any(context_tokens > limits.max_model_len for limits in pools.values()):
        return Sessions()
    first_role = next(iter(pools))
    running, running_limit = _running(context_tokens, pools["decode"])
    cached, cached_limit = _cached(context_tokens, pools[first_role], with_host_cache)
    return Sessions(running * replicas["decode"], cached * replicas[first_role], running_limit, cached_limit)


def _running(context_tokens: int, limits: Limits) -> tuple[int, Limit]:
    in_pool = limits.num_pages // cdiv(context_tokens, limits.page_size)
    if limits.max_num_seqs < in_pool:
        return limits.max_num_seqs, "max_num_seqs"
    return in_pool, "max_total_tokens"


def _cached(context_tokens: int, limits: Limits, with_host_cache: bool) -> tuple[int, Limit]:
    """The host also has what is on the GPU, so the larger tier decides."""
    if not limits.has_prefix_cache:
        return 0, "prefix_cache"
    num_pages = cdiv(context_tokens, limits.page_size)
    on_gpu, host_pages = limits.num_pages // num_pages, num_pages
    gpu_limit: Limit = "max_total_tokens"
    if limits.has_state:
        if (resumable := int(limits.num_checkpoints * _RESUMABLE_FRACTION)) < on_gpu:
            on_gpu, gpu_limit = resumable, "max_state_checkpoints"
        state_pages = limits.host_pages_per_checkpoint
        host_pages += state_pages * (_LATEST_STATES + num_pages // (TIP_SPACING * state_pages))
    on_host = limits.num_host_pages // host_pages if with_host_cache else 0
    return (on_host, "host_cache_gib") if on_host > on_gpu else (on_gpu, gpu_limit)
