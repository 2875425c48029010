"""Splits a text into pieces that, tokenised apart, give the ids of the whole. Each piece can then be cached.

The tokenizers library first finds the added tokens, then splits what lies between them into words, and then tokenises
each word alone. So a text can be split at the start of an added token that is found whatever surrounds it (a marker),
or at the end of a word under a pattern that we know. A tokenizer that has neither gets its texts whole.
"""

import re
import string
from collections.abc import Iterator
from itertools import groupby
from statistics import mode

import tokenizers

from glm_ray.api.tokenization.words import ONE_WORD, split_between_words, word_pattern

# No token spans this character, which is itself left out. It is half of a surrogate pair, so no request can hold it.
TOKEN_BREAK = "\udfff"
# A word always ends before these: a space after anything visible, and punctuation after a letter.
_AFTER_WORD = " \n,.\u3002\uff0c"
_WORD_END = re.compile(rf"[{_AFTER_WORD}](?:(?<=\S )|(?<=[A-Za-z\u4e00-\u9fa5].))", re.DOTALL)
_MIN_PIECE_CHARACTERS = 256
_SEARCH_CHARACTERS = 4096  # A search holds the GIL, so it covers only so many at a time.
_MAX_PIECE_CHARACTERS = 8192


def _find_markers(backend: tokenizers.Tokenizer) -> list[str]:
    """The added tokens that no other can overlap, and that neither depend on the text before them nor change it."""
    added_tokens = backend.get_added_tokens_decoder().values()
    texts = {token.content for token in added_tokens}
    prefixes = {text[:stop] for text in texts for stop in range(1, len(text))}
    suffixes = {text[start:] for text in texts for start in range(1, len(text))}
    all_texts = TOKEN_BREAK.join(texts)
    has_single_word_tokens = any(token.single_word for token in added_tokens)

    def may_overlap_another(text: str) -> bool:
        substrings = {text[start:stop] for stop in range(len(text) + 1) for start in range(stop)}
        lies_within_another = all_texts.count(text) > 1
        holds_another = len(substrings & texts) > 1
        shares_an_end = any(text[:at] in suffixes or text[at:] in prefixes for at in range(1, len(text)))
        return lies_within_another or holds_another or shares_an_end

    def ignores_its_surroundings(token: tokenizers.AddedToken) -> bool:
        text = token.content
        if token.lstrip or token.single_word or text != text.strip():
            return False
        # A single-word token just before this one looks at its first character, which a split would hide.
        if has_single_word_tokens and text[0] not in string.punctuation.replace("_", ""):
            return False
        return not token.normalized or backend.normalizer is None

    return [
        token.content
        for token in added_tokens
        if ignores_its_surroundings(token) and not may_overlap_another(token.content)
    ]


def _trie_pattern(sorted_texts: list[str]) -> str:
    """A pattern for any of the texts that reads each character once, however many of them begin alike."""
    if len(sorted_texts) == 1:
        return re.escape(sorted_texts[0])
    branches = [
        re.escape(first) + _trie_pattern([text[1:] for text in group])
        for first, group in groupby(sorted_texts, lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)})"


class TextSplitter:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        markers = sorted([TOKEN_BREAK, *_find_markers(backend)])
        self._any_marker = re.compile(_trie_pattern(markers))
        # A search for markers that share their first character is several times quicker, and most of them do.
        usual_first = mode(marker[0] for marker in markers)
        self._usual_marker = re.compile(_trie_pattern([marker for marker in markers if marker[0] == usual_first]))
        self._max_marker_length = max(map(len, markers))
        self._max_piece_length = _MAX_PIECE_CHARACTERS + self._max_marker_length

        added_texts = {token.content for token in backend.get_added_tokens_decoder().values()}
        pattern = word_pattern(backend)
        may_end_word_within_token = any(set(text[1:]) & set(_AFTER_WORD) for text in added_texts)
        self._splits_at_word_ends = pattern not in (None, ONE_WORD) and not may_end_word_within_token
        # Text between markers is sure to hold no added token only if all added tokens are markers.
        self._word_pattern = pattern if added_texts <= set(markers) else None

    def is_long_word(self, piece: str) -> bool:
        """Whether a piece is a single long word, which the tokenizer only turns into bytes and merges."""
        return len(piece) > self._max_piece_length and self._word_pattern is not None

    def pieces(self, text: str) -> Iterator[str]:
        """The splits depend on the nearby text and not on positions, so soon after an edit they fall as before."""
        start = 0
        while start < len(text):
            stop = self._next_split(text, start + _MIN_PIECE_CHARACTERS)
            if stop - start > self._max_piece_length and self._word_pattern:
                # Only the piece's beginning, which was not searched, can hold markers. The rest is split into words.
                head_end = start + _MIN_PIECE_CHARACTERS + self._max_marker_length
                markers = self._any_marker.finditer(text, start, head_end)
                after_markers = max((marker.end() for marker in markers), default=start)
                yield text[start:after_markers]
                yield from split_between_words(text[after_markers:stop], self._word_pattern, _MAX_PIECE_CHARACTERS)
            else:
                yield text[start:stop]
            start = stop

    def _next_split(self, text: str, earliest: int) -> int:
        """Only the quick first search may pass over a marker, so a long piece holds none after `earliest`."""
        if marker := self._usual_marker.search(text, earliest, earliest + _SEARCH_CHARACTERS):
            return marker.start()
        for start in range(earliest, len(text), _SEARCH_CHARACTERS):
            stop = start + _SEARCH_CHARACTERS
            if marker := self._any_marker.search(text, start, stop + self._max_marker_length):
                return marker.start()
            if self._splits_at_word_ends and stop < len(text):
                # The longest line nearby is likely to be chosen again when an edit has shifted this window.
                middle = start + _SEARCH_CHARACTERS // 2
                longest_line = max(text[middle:stop].split("\n"), key=len)
                landmark = text.find(longest_line, middle)
                if word_end := _WORD_END.search(text, landmark, stop) or _WORD_END.search(text, start, landmark):
                    return word_end.start()
        return len(text)
