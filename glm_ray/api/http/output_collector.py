"""Keeps the pieces of a reply that is not streamed until its last has come, in little memory."""

from glm_ray.api.generation import Piece
from glm_ray.api.limits import MAX_OUTPUT_LOGPROBS
from glm_ray.api.parsing.parser import merge_deltas
from glm_ray.errors import RequestError

_PIECES_PER_JOIN = 256


def _join(pieces: list[Piece]) -> Piece:
    last = pieces[-1]
    return Piece(
        deltas=merge_deltas(delta for piece in pieces for delta in piece.deltas),
        tokens=[token for piece in pieces for token in piece.tokens],
        offsets=[offset for piece in pieces for offset in piece.offsets],
        finish_reason=last.finish_reason,
        stop_string=last.stop_string,
        reasoning_tokens=last.reasoning_tokens,
    )


class OutputCollector:
    """A piece takes about a kilobyte, so pieces are joined as they come, and tokens that aren't reported dropped."""

    def __init__(self, num_choices: int, keeps_tokens: bool) -> None:
        self.num_tokens = 0
        self.num_entries = 0  # tokens that are kept, and their top log-probabilities
        self._keeps_tokens = keeps_tokens
        self._joined: list[list[Piece]] = [[] for _ in range(num_choices)]
        self._not_joined: list[list[Piece]] = [[] for _ in range(num_choices)]

    def add(self, index: int, piece: Piece) -> None:
        self.num_tokens += len(piece.tokens)
        if self._keeps_tokens:
            self.num_entries += sum(1 + len(token.top_logprobs) for token in piece.tokens)
        if self.num_entries > MAX_OUTPUT_LOGPROBS:
            message = f"The reply has more than {MAX_OUTPUT_LOGPROBS} log-probabilities or token ids: stream it."
            raise RequestError(message, 413, "stream")
        not_joined = self._not_joined[index]
        not_joined.append(piece)
        if len(not_joined) == _PIECES_PER_JOIN or piece.finish_reason:
            joined = _join(not_joined)
            if not self._keeps_tokens:
                del joined.tokens[1:-1], joined.offsets[1:-1]  # The first and the last are enough to tell the usage.
            self._joined[index].append(joined)
            not_joined.clear()

    def choices(self) -> list[Piece]:
        """One piece for each choice. All of them must have finished."""
        return [_join(pieces) for pieces in self._joined]
