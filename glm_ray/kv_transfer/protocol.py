"""How a request moves from a prefill replica to a decode replica, and which rank reads from which. No torch.

    prefill: sender.py              decode: receiver.py
    Offer         ───────────────▶  takes pages, and looks in its own prefix cache
    PagesReady    ───────────────▶  pulls what it lacks, on every rank       (after each chunk)
    PagesReady + first token ────▶  pulls the rest and any recurrent state, and starts decoding
                  ◀───────────────  Release

The sender and the receiver run on rank 0. The reads are done by a thread of each decode rank (connector.py).

Prefill keeps offered pages until the Release, even after an abort, since decode may be reading them. That lease also
ends when the link between the two does, and prefill may be the first to see it break, while reads still succeed. So
prefill's rank 0 keeps each lease's number in a word of memory, which it clears before it frees the pages, and decode
reads that word after each read of pages. If the number is still there, nothing had been overwritten. A question by
message would make the stream wait for the end of prefill's step.

Transfers run beside steps, and only rank 0 says when a step is complete. That is enough, because no rank touches a page
or state after its part of a step's last all-reduce. By then, on all ranks, what the step computed can be read, and
what it frees can be overwritten.
"""

from typing import NamedTuple

from glm_ray.ipc.kv_transfer import PageSource


class RankContact(NamedTuple):
    """How rank 0 reaches one rank of its own replica."""

    address: str
    source: PageSource | None  # set if other ranks read its pages
    connector: str | None  # the address of its transfer thread, on a decode rank that gets its prompts from prefill


class RankPair(NamedTuple):
    decode_rank: int
    source: PageSource  # the prefill rank that it reads from
    page_indices: range  # which of the sequence's pages it reads there


def pair_ranks(prefill_sources: list[PageSource], page_indices: range) -> list[RankPair]:
    """Who reads these pages of a sequence from whom. Both pools have one layout, so rank i reads from rank i.

    Pages that are the same on all ranks leave the prefill host only once: each decode rank reads a share of them, and
    the receiver then has it read the other shares from the ranks beside it.
    """
    pairs, num_pages, num_ranks = [], len(page_indices), len(prefill_sources)
    for rank, source in enumerate(prefill_sources):
        share = page_indices
        if source.same_on_all_ranks:
            share = page_indices[num_pages * rank // num_ranks : num_pages * (rank + 1) // num_ranks]
        pairs.append(RankPair(rank, source, share))
    return pairs
