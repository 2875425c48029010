"""What each stream would draft in the next step, on a replica that speculates. No torch.

The step before may still run, so a stream's latest tokens are unknown. A copy is then taken to have gone on through
them, and the device picks the part of it that follows the tokens which were accepted.
"""

from collections import Counter

from glm_ray.memory.sizing import MAX_VERIFIED_TOKENS
from glm_ray.scheduler.batch import Chunk, ScheduledBatch
from glm_ray.scheduler.sequence import Sequence
from glm_ray.spec_decode.draft_length import CopyChances, DraftChoice, DraftLength
from glm_ray.spec_decode.ngram import MatchOdds, NgramIndex

_NO_DRAFTS = DraftChoice(0, False)


class Drafter:
    def __init__(self, draft_length: DraftLength, max_copied_tokens: int) -> None:
        """With no `max_copied_tokens`, only the draft layer drafts."""
        self._draft_length, self._max_copied_tokens = draft_length, max_copied_tokens
        self._odds = MatchOdds()
        self._indexes: dict[Sequence, NgramIndex] = {}
        self._incomplete: dict[Sequence, NgramIndex] = {}  # in the order of their turns

    def add(self, sequence: Sequence) -> None:
        if self._max_copied_tokens and sequence.max_tokens > 1 and sequence not in self._indexes:
            index = self._indexes[sequence] = NgramIndex(sequence.tokens, sequence.max_tokens)
            if not index.is_complete:
                self._incomplete[sequence] = index

    def remove(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)
        self._incomplete.pop(sequence, None)

    def index_a_slice(self) -> bool:
        """Of one prompt, in turn. False once there is no more to do."""
        if self._incomplete:
            sequence = next(iter(self._incomplete))
            index = self._incomplete.pop(sequence)
            index.index_earlier_slice()
            if not index.is_complete:
                self._incomplete[sequence] = index
        return bool(self._incomplete)

    def choose(self, decoding: list[Sequence], chunks: list[Chunk]) -> list[DraftChoice]:
        """For each of `decoding`."""
        num_seqs = len(decoding) + len(chunks)
        if 2 * num_seqs > MAX_VERIFIED_TOKENS:
            return [_NO_DRAFTS] * len(decoding)
        chances = self._copy_chances([sequence for sequence in decoding if sequence.may_draft])
        num_tokens = len(decoding) + sum(chunk.num_tokens for chunk in chunks)
        choices = self._draft_length.choose(Counter(chances.values()), num_seqs, num_tokens)
        return [choices[chances[sequence]] if sequence.may_draft else _NO_DRAFTS for sequence in decoding]

    def copy(self, sequence: Sequence, num_drafts: int) -> list[int]:
        """What `Drafts.copied` holds for a sequence, which is not yet scheduled for the step."""
        num_unknown = _unknown_tokens(sequence)
        return self._indexes[sequence].continuation(num_unknown + num_drafts)[num_unknown - sequence.drafts_in_flight :]

    def learn(self, batch: ScheduledBatch, accepted: list[int] | None) -> None:
        drafted_counts, accepted_counts = [], []
        if batch.step.drafts and accepted:
            for index, copied in enumerate(batch.step.drafts.copied):
                if not copied and not batch.sequences[index].has_ended:
                    drafted_counts.append(batch.step.query_lens[index] - 1)
                    accepted_counts.append(accepted[index])
        self._draft_length.learn(drafted_counts, accepted_counts)

    def _copy_chances(self, streams: list[Sequence]) -> dict[Sequence, CopyChances]:
        """A stream copies no more tokens than have matched. Long matches are rounded, to leave few cases to weigh."""
        chances: dict[Sequence, CopyChances] = dict.fromkeys(streams, ())
        by_case: dict[tuple[int, int], CopyChances] = {}
        for sequence in streams if self._indexes else ():
            index = self._indexes[sequence]
            index.catch_up(self._odds)
            if index.match_tokens:
                match_tokens = index.match_tokens if index.match_tokens < 8 else index.match_tokens // 8 * 8
                case = match_tokens, (num_unknown := _unknown_tokens(sequence))
                if case not in by_case:
                    num_tokens = num_unknown + min(match_tokens, self._max_copied_tokens)
                    by_case[case] = tuple(self._odds.chances(match_tokens, num_tokens)[num_unknown:])
                chances[sequence] = by_case[case]
        return chances


def _unknown_tokens(sequence: Sequence) -> int:
    """The most that the step in flight adds."""
    return sequence.scheduled + 1 - len(sequence.tokens)
