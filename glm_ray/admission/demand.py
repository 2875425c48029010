"""How many replicas a pool's work would fill, which is what autoscaling follows."""

from glm_ray.admission.ledger import Account
from glm_ray.config.settings import AdmissionSettings
from glm_ray.ipc.admission import Reserve

_TARGET_FULLNESS = 0.8  # of a replica's pages or slots


def replicas_wanted(pool: list[Account], queued: list[Reserve], settings: AdmissionSettings) -> float:
    """`pool` has at least one replica, and `queued` are the requests that wait for its memory."""
    report, limits = pool[0].report, pool[0].report.limits
    pages = sum(account.used_pages for account in pool) + sum(map(pool[0].pages_for, queued))
    slots = sum(account.used_slots for account in pool) + len(queued)
    for_memory = max(pages / limits.num_pages, slots / limits.max_num_seqs) / _TARGET_FULLNESS
    if report.role == "decode":
        for_speed = slots / (settings.streams_per_decode_replica or limits.max_num_seqs)
    else:
        for_speed = pages * limits.page_size / settings.prompt_tokens_per_prefill_replica
    return max(for_memory, for_speed)
