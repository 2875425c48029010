"""Where a text can be cut so that its pieces, tokenised apart, give the ids of the whole.

The tokenizers library first finds the added tokens, then splits what lies between them into words, and then tokenises
each word alone. So a seam is the start of an added token that is found whatever surrounds it (a marker), or the end of
a word under a pattern that we know. A tokenizer that has neither gets its texts whole.
"""

import re
import string
from collections.abc import Iterator
from itertools import groupby
from statistics import mode

import tokenizers

from glm_ray.api.tokenization.words import ONE_WORD, between_words, word_pattern

# No token spans this character, which is itself left out. It is half of a surrogate pair, so no request can hold it.
TOKEN_BREAK = "\udfff"
# A word always ends before these: a space after anything visible, and punctuation after a letter.
_AFTER_WORD = " \n,.\u3002\uff0c"
_WORD_END = re.compile(rf"[{_AFTER_WORD}](?:(?<=\S )|(?<=[A-Za-z\u4e00-\u9fa5].))", re.DOTALL)
_SHORTEST_PIECE = 256  # in characters, as are the next two
_USUAL_PIECE = 4096
_LONGEST_PIECE = 8192


def _markers(backend: tokenizers.Tokenizer) -> list[str]:
    """The added tokens that no other can overlap, and that neither depend on the text before them nor change it."""
    added = backend.get_added_tokens_decoder().values()
    texts = {token.content for token in added}
    heads = {text[:stop] for text in texts for stop in range(1, len(text))}
    tails = {text[start:] for text in texts for start in range(1, len(text))}
    joined, has_single_words = TOKEN_BREAK.join(texts), any(token.single_word for token in added)

    def overlaps(text: str) -> bool:
        places = range(1, len(text))
        parts = {text[start:stop] for stop in range(len(text) + 1) for start in range(stop)}
        is_nested = joined.count(text) > 1 or len(parts & texts) > 1
        return is_nested or any(text[:place] in tails or text[place:] in heads for place in places)

    def stands_alone(token: tokenizers.AddedToken) -> bool:
        text = token.content
        if token.lstrip or token.single_word or text != text.strip():
            return False
        if has_single_words and text[0] not in string.punctuation.replace("_", ""):
            return False
        return not token.normalized or backend.normalizer is None

    return [token.content for token in added if stands_alone(token) and not overlaps(token.content)]


def _any_of(texts: list[str]) -> str:
    """A pattern that reads each character once, however many of the sorted texts begin alike."""
    if len(texts) == 1:
        return re.escape(texts[0])
    groups = groupby(texts, lambda text: text[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of([text[1:] for text in own]) for first, own in groups)})"


class TextSplitter:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        markers = sorted([TOKEN_BREAK, *_markers(backend)])
        self._marker, self._longest_marker = re.compile(_any_of(markers)), max(map(len, markers))
        # A search for one first character is several times quicker, and most markers share theirs.
        usual_first = mode(marker[0] for marker in markers)
        self._usual_marker = re.compile(_any_of([marker for marker in markers if marker[0] == usual_first]))
        self._longest_piece = _LONGEST_PIECE + self._longest_marker
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        hides_word_ends = any(set(text[1:]) & set(_AFTER_WORD) for text in added)
        pattern = word_pattern(backend)
        self._has_word_ends = pattern not in (None, ONE_WORD) and not hides_word_ends
        self._word_pattern = pattern if {*added} <= {*markers} else None

    def is_long_word(self, piece: str) -> bool:
        """Whether one of `pieces` is a single word, which the tokenizer only turns into bytes and merges."""
        return len(piece) > self._longest_piece and self._word_pattern is not None

    def pieces(self, text: str) -> Iterator[str]:
        """The cuts depend on the nearby text, not on positions, so that they fall as before soon after an edit."""
        start = 0
        while start < len(text):
            stop = self._next(text, start + _SHORTEST_PIECE)
            if stop - start > self._longest_piece and self._word_pattern:
                head = self._marker.finditer(text, start, start + _SHORTEST_PIECE + self._longest_marker)
                plain = max((found.end() for found in head), default=start)
                yield text[start:plain]
                yield from between_words(text[plain:stop], self._word_pattern, _LONGEST_PIECE)
            else:
                yield text[start:stop]
            start = stop

    def _next(self, text: str, first: int) -> int:
        """Searches a little at a time, since a search holds the GIL. Only the first may pass over a marker."""
        if found := self._usual_marker.search(text, first, first + _USUAL_PIECE):
            return found.start()
        for start in range(first, len(text), _USUAL_PIECE):
            stop = start + _USUAL_PIECE
            if found := self._marker.search(text, start, stop + self._longest_marker):
                return found.start()
            if self._has_word_ends and stop < len(text):
                middle = start + _USUAL_PIECE // 2
                landmark = text.find(max(text[middle:stop].split("\n"), key=len), middle)
                if found := _WORD_END.search(text, landmark, stop) or _WORD_END.search(text, start, landmark):
                    return found.start()
        return len(text)
