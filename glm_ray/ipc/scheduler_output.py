"""What rank 0's scheduler tells every rank's model runner to do in one step."""

from typing import NamedTuple

import msgspec

from glm_ray.ipc.records import Tagged
from glm_ray.ipc.requests import Sampling


class SlotStart(NamedTuple):
    """A slot has a new owner, which samples in this way."""

    slot: int
    sampling: Sampling


class NewPages(NamedTuple):
    """Entries of a slot's page table, from `first_index` on."""

    slot: int
    first_index: int
    pages: list[int]


class StateRestore(NamedTuple):
    """Before the step, a slot's recurrent state is set to a checkpoint, or to zeros if that is None."""

    slot: int
    checkpoint: int | None


class StateSave(NamedTuple):
    """During the step, a slot's recurrent state is copied to a checkpoint when it has been through `length` tokens."""

    slot: int
    length: int
    checkpoint: int


class StateSnapshot(NamedTuple):
    """Before the step, and after its restores, a slot's recurrent state is copied to a checkpoint."""

    slot: int
    checkpoint: int


class Drafts(NamedTuple):
    """For each sequence that feeds back. All of its tokens in the step but the first are drafts."""

    # Those of the step before, if the host has not seen its result. They count as accepted in `lengths`.
    in_flight: list[int]
    # Empty if the draft layer proposes. The drafts begin after as many of these as that step accepted.
    copied: list[list[int]]


class Encode(NamedTuple):
    """Before the forward pass, an image goes through some of the vision tower's blocks."""

    token_ids: list[int]  # negative: the rows of the embedding table that the last block fills
    rows: int
    columns: int
    first_block: int
    stop_block: int
    cost_tokens: int = 0  # how many tokens of a prompt would take as long
    canvas: bytes = b""  # with the first block, and only for the first of the tower's ranks


class SchedulerOutput(Tagged):
    """One forward pass. Sequences that feed back come first, and then the chunks, shortest first.

    A sequence "feeds back" if its input is the token that its slot sampled last, which is still on the device.
    """

    starts: list[SlotStart]
    new_pages: list[NewPages]
    slots: list[int]  # this and the next two have one entry for each sequence
    query_lens: list[int]  # tokens that the step computes
    lengths: list[int]  # tokens in the cache after the step
    num_fed_back: int
    token_ids: list[int]  # of all the chunks, one after another. An image's are those of its `Encode`
    top_logprobs: int  # the largest number that any sequence wants
    # These two are only for a model with recurrent state.
    restores: list[StateRestore] = msgspec.field(default_factory=list)
    saves: list[StateSave] = msgspec.field(default_factory=list)
    processes_logits: bool = False  # rank 0 will sample some tokens again, from logits that it has changed
    # For prompt log-probabilities: which of the step's tokens score the prompt token after them, and those tokens.
    scored_indices: list[int] = msgspec.field(default_factory=list)
    scored_token_ids: list[int] = msgspec.field(default_factory=list)
    # A draft layer needs the token after each chunk. None stands for one that this step samples.
    next_token_ids: list[int | None] = msgspec.field(default_factory=list)
    drafts: Drafts | None = None  # in a verify step
    scrubbed_pages: list[int] = msgspec.field(default_factory=list)  # to fill with zeros, before anything else
    snapshots: list[StateSnapshot] = msgspec.field(default_factory=list)
    encodes: list[Encode] = msgspec.field(default_factory=list)
    # These two are for the stages before the last. They don't sample, and so are told the tokens that are fed back.
    fed_back_ids: list[int] = msgspec.field(default_factory=list)
    # Before all else, their recurrent state goes through so many tokens of each sequence of the oldest verify steps.
    kept: list[list[int]] = msgspec.field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        """With the padding of those that feed back."""
        return self.num_fed_back * self.tokens_per_seq + len(self.token_ids)

    @property
    def encoder_tokens(self) -> int:
        return sum(encode.cost_tokens for encode in self.encodes)

    def without_pixels(self) -> "SchedulerOutput":
        if not self.encodes:
            return self
        return msgspec.structs.replace(self, encodes=[encode._replace(canvas=b"") for encode in self.encodes])

    def without_padding(self, drafts: list[list[int]]) -> list[list[int]]:
        """`drafts` has a row for each sequence that feeds back, all of one length."""
        query_lens = self.query_lens[: self.num_fed_back]
        return [tokens[: query_len - 1] for tokens, query_len in zip(drafts, query_lens, strict=True)]

    @property
    def tokens_per_seq(self) -> int:
        """Each sequence that feeds back is padded to so many tokens, and every sequence has so many samples."""
        return max(self.query_lens[: self.num_fed_back]) if self.drafts else 1

    @property
    def proposal_depth(self) -> int:
        """The most drafts that the draft layer makes for a sequence."""
        pairs = zip(self.query_lens, self.drafts.copied if self.drafts else [], strict=False)
        return max((query_len - 1 for query_len, copied in pairs if not copied), default=0)
