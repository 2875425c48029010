"""From rank 0 to the other ranks."""

import msgspec

from glm_ray.ipc.records import Tagged
from glm_ray.ipc.requests import Sampling


class SchedulerOutput(Tagged):
    """What one forward pass computes. Sequences come in order of their row counts."""

    starts: list[tuple[int, Sampling]]  # slots that have a new owner
    new_pages: list[tuple[int, int, list[int]]]  # slot, index in its page table, pages from there on
    slots: list[int]
    query_lens: list[int]
    lengths: list[int]  # tokens in the cache after this step
    num_fed_back: int  # the leading sequences whose token is their slot's last sample, still on the device
    token_ids: list[int]  # of all other rows
    top_logprobs: int  # the most that any sequence wants
    # Only for a model with recurrent state:
    restores: list[tuple[int, int | None]] = msgspec.field(default_factory=list)  # slot, checkpoint or None for zeros
    saves: list[tuple[int, int, int]] = msgspec.field(default_factory=list)  # slot, its length by then, checkpoint
    processes_logits: bool = False  # rank 0 draws some tokens again, from changed logits
    scored_indices: list[int] = msgspec.field(default_factory=list)  # whose next prompt token gets a log-probability
    scored_token_ids: list[int] = msgspec.field(default_factory=list)
    # Only with a draft layer:
    next_token_ids: list[int | None] = msgspec.field(default_factory=list)  # after each chunk; None: it is sampled
    # Sequences have one row and then their drafts, in any order of counts. Of one that feeds back, the length is a
    # bound: it counts the drafts of the step before as accepted.
    is_speculative: bool = False
    scrubbed_pages: list[int] = msgspec.field(default_factory=list)  # to fill with zeros, before anything else
