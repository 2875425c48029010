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


class Read(NamedTuple):
    """What one decode rank reads from the prefill rank of the same number."""

    rank: int
    region: int
    page_indices: range  # which of the sequence's pages
    passed_on_to: list[int]  # the decode ranks that then read them from this one


def plan_reads(prefill_sources: list[PageSource], page_indices: range) -> list[Read]:
    """Who reads these pages of a sequence. Both pools have one layout, so they go from owner to owner.

    Every byte leaves the prefill host once. Where several ranks hold the same, each decode rank reads a share of the
    pages, and the receiver then has it read the other shares from the ranks beside it.
    """
    reads, num_pages = [], len(page_indices)
    for rank, source in enumerate(prefill_sources):
        for region, (_, shard) in enumerate(source.regions):
            holders = [index for index, other in enumerate(prefill_sources) if other.regions[region].shard == shard]
            start, stop = (num_pages * (holders.index(rank) + end) // len(holders) for end in (0, 1))
            reads.append(Read(rank, region, page_indices[start:stop], [other for other in holders if other != rank]))
    return reads
