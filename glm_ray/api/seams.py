"""Where a text can be cut so that its pieces, tokenised apart, give the ids of the whole.

The tokenizers library first finds the added tokens, then splits what lies between them into words, and then tokenises
each word alone. So a seam is the start of an added token that is found whatever surrounds it (a marker), or the end of
a word under a pattern that we know. A tokenizer that has neither gets its texts whole.
"""

import json
import re
import string
from collections.abc import Iterator
from itertools import groupby

import tokenizers

# No token spans this character, which is itself left out. It is half of a surrogate pair, so no request can hold it.
CUT = "\udfff"
GLM_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SINGLE_DIGITS = r"\p{N}|\P{N}+"
# Under those patterns a word always ends before these: a space after anything visible, and punctuation after a letter.
# The patterns never look back, and look ahead only from white space, so neither side depends on the other.
_AFTER_WORD = " \n,.\u3002\uff0c"
_WORD_END = re.compile(rf"[{_AFTER_WORD}](?:(?<=\S )|(?<=[A-Za-z\u4e00-\u9fa5].))", re.DOTALL)
_SHORTEST_PIECE = 256  # in characters, as is the next
_USUAL_PIECE = 4096


def word_patterns(backend: tokenizers.Tokenizer) -> list[str] | None:
    """The patterns that split text into words of bytes, one after the other. None if the tokenizer does more."""
    added = backend.get_added_tokens_decoder().values()
    if backend.normalizer is not None or backend.pre_tokenizer is None:
        return None
    if any(token.lstrip or token.rstrip or token.single_word for token in added):
        return None
    described = json.loads(backend.pre_tokenizer.__getstate__())
    match described.get("pretokenizers", [described]):
        case [*splits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}]:
            last = [_GPT2_WORDS] if use_regex else []
        case _:
            return None
    if splits == [{"type": "Split", "pattern": {"Regex": GLM_WORDS}, "behavior": "Isolated", "invert": False}]:
        return [GLM_WORDS, *last]
    if splits == [{"type": "Digits", "individual_digits": True}] and use_regex:
        return [_SINGLE_DIGITS, *last]
    return None if splits else last


def _markers(backend: tokenizers.Tokenizer) -> list[str]:
    """The added tokens that no other can overlap, and that neither depend on the text before them nor change it."""
    added = backend.get_added_tokens_decoder().values()
    texts = {token.content for token in added}
    heads = {text[:stop] for text in texts for stop in range(1, len(text))}
    tails = {text[start:] for text in texts for start in range(1, len(text))}
    joined, has_single_words = CUT.join(texts), any(token.single_word for token in added)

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


class Seams:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        markers = sorted([CUT, *_markers(backend)])
        self._marker, self._longest_marker = re.compile(_any_of(markers)), max(map(len, markers))
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        hides_word_ends = any(set(text[1:]) & set(_AFTER_WORD) for text in added)
        self._has_word_ends = bool(word_patterns(backend)) and not hides_word_ends

    def pieces(self, text: str) -> Iterator[str]:
        """The cuts depend on the nearby text, not on positions, so that they fall as before soon after an edit."""
        start = 0
        while start < len(text):
            stop = self._next(text, start + _SHORTEST_PIECE)
            yield text[start:stop]
            start = stop

    def _next(self, text: str, first: int) -> int:
        """Searches a little at a time, since a search holds the GIL."""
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
