"""Has sequences that begin alike compute that beginning once: the later ones wait until they find it cached."""

from glm_ray.ipc.requests import SHORT_TURN_TOKENS
from glm_ray.kv_cache.manager import KVCacheManager
from glm_ray.scheduler.sequence import AwaitedPrefix, Sequence, Status

MIN_SHARED_PAGES = 4  # fewer are not worth the wait for a step


def is_bringing_prompt(sequence: Sequence) -> bool:
    """Whether it has its memory, and is on its way to having its prompt there."""
    has_started = sequence.cache.slot is not None and not sequence.has_ended
    return has_started and not sequence.paused and sequence.computed < len(sequence.request.prompt)


def leader_of(sequence: Sequence, started: list[Sequence], kv_cache: KVCacheManager) -> Sequence | None:
    """The one of `started` that a waiting sequence should wait for, if any."""
    if awaited := sequence.awaited_prefix:
        if is_bringing_prompt(awaited.leader) and awaited.leader.computed < awaited.num_tokens:
            return awaited.leader
        sequence.awaited_prefix = None
    needs_state = sequence.status is not Status.WAITING_TO_RECEIVE
    for other in started:
        num_tokens = kv_cache.shared_tokens(sequence.cache, other.cache, sequence.reusable_tokens, MIN_SHARED_PAGES)
        if num_tokens <= other.computed:
            continue
        # A received prompt is cached only once all of it has come.
        if other.status is Status.RECEIVING and len(other.tokens) - num_tokens > SHORT_TURN_TOKENS:
            continue
        if not needs_state or kv_cache.plan_fork(other.cache, other.scheduled, num_tokens):
            sequence.awaited_prefix = AwaitedPrefix(other, num_tokens)
            return other
    return None
