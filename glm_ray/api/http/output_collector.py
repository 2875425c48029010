"""Keeps the pieces of a reply that is not streamed until its last has come, in little memory."""

from glm_ray.api.generation import Piece, merge_deltas
from glm_ray.api.limits import MAX_OUTPUT_LOGPROBS
from glm_ray.errors import RequestError

_PIECES_AT_ONCE = 256


def _joined(pieces: list[Piece]) -> Piece:
    last = pieces[-1]
    return Piece(
        merge_deltas(delta for piece in pieces for delta in piece.deltas),
        [token for piece in pieces for token in piece.tokens],
        [offset for piece in pieces for offset in piece.offsets],
        last.finish_reason,
        last.stop_string,
        last.reasoning_tokens,
    )


class OutputCollector:
    """A piece takes about a kilobyte. Joined, and without tokens that nobody asked to see, they take their text."""

    def __init__(self, num_choices: int, keeps_tokens: bool) -> None:
        self.num_tokens = self.num_entries = 0  # an entry is a token that is kept, or one of its alternatives
        self._keeps_tokens = keeps_tokens
        self._earlier: list[list[Piece]] = [[] for _ in range(num_choices)]
        self._recent: list[list[Piece]] = [[] for _ in range(num_choices)]

    def add(self, index: int, piece: Piece) -> None:
        self.num_tokens += len(piece.tokens)
        if self._keeps_tokens:
            self.num_entries += sum(1 + len(token.top_logprobs) for token in piece.tokens)
        if self.num_entries > MAX_OUTPUT_LOGPROBS:
            message = f"The reply has more than {MAX_OUTPUT_LOGPROBS} log-probabilities or token ids: stream it."
            raise RequestError(message, 413, "stream")
        (recent := self._recent[index]).append(piece)
        if len(recent) == _PIECES_AT_ONCE or piece.finish_reason:
            run = _joined(recent)
            if not self._keeps_tokens:
                del run.tokens[1:-1], run.offsets[1:-1]  # the first and the last tell the usage
            self._earlier[index].append(run)
            recent.clear()

    def choices(self) -> list[Piece]:
        return list(map(_joined, self._earlier))
