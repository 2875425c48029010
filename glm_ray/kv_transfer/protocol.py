"""How a request moves from a prefill replica to a decode replica. No torch.

    prefill: sender.py              decode: receiver.py
    Offer         ───────────────▶  takes pages, and looks in its own prefix cache
    PagesReady    ───────────────▶  pulls what it lacks, on every rank       (after each chunk)
    PagesReady + first token ────▶  pulls the rest and any recurrent state, and starts decoding
                  ◀───────────────  Release

The sender and the receiver run on rank 0. routes.py says which rank reads what from which, and a thread of each decode
rank does the reading (connector.py).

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
    source: PageSource | None  # None in a colocated replica
    connector: str | None  # the address of its transfer thread, on a decode rank that gets its prompts from prefill
