"""How many sessions of one length a deployment's memory holds, if they share no prefix. No torch."""

from collections.abc import Mapping
from typing import NamedTuple

from glm_ray.config.settings import Role
from glm_ray.integers import cdiv
from glm_ray.ipc.admission import Limits

TIP_SPACING = 2  # the host cache keeps an earlier turn's state after pages of at least so many times its size
_LATEST_STATES = 2  # those at the ends of a session's last prompt and of its reply
_RESUMABLE_FRACTION = 0.75  # of a GPU's state checkpoints, which are each some conversation's latest


class Sessions(NamedTuple):
    running: int = 0  # with a request under way
    cached: int = 0  # whose next turn finds its history


def count_sessions(
    context_tokens: int, pools: Mapping[Role, Limits], replicas: Mapping[Role, int], with_host_cache: bool
) -> Sessions:
    """A request spends most of its time in decode, and finds its prefix in the pool that takes prompts."""
    if any(context_tokens > limits.max_model_len for limits in pools.values()):
        return Sessions()
    decode, first_role = pools["decode"], next(iter(pools))
    running = min(decode.max_num_seqs, decode.num_pages // cdiv(context_tokens, decode.page_size))
    cached = _cached(context_tokens, pools[first_role], with_host_cache)
    return Sessions(running * replicas["decode"], cached * replicas[first_role])


def _cached(context_tokens: int, limits: Limits, with_host_cache: bool) -> int:
    """The host also has what is on the GPU, so the larger tier decides."""
    if not limits.has_prefix_cache:
        return 0
    num_pages = cdiv(context_tokens, limits.page_size)
    on_gpu, host_pages = limits.num_pages // num_pages, num_pages
    if limits.has_state:
        on_gpu = min(on_gpu, int(limits.num_checkpoints * _RESUMABLE_FRACTION))
        state_pages = limits.host_pages_per_checkpoint
        host_pages += state_pages * (_LATEST_STATES + num_pages // (TIP_SPACING * state_pages))
    return max(on_gpu, limits.num_host_pages // host_pages if with_host_cache else 0)
