"""A lower bound on the number of a text's tokens, so that a huge text can be refused without being tokenised."""

import string
from functools import cached_property

import numpy as np
import tokenizers

from glm_ray.api.tokenization.long_words import BYTE_BY_CHARACTER
from glm_ray.api.tokenization.words import GPT2_WORDS, ONE_WORD, word_pattern

_CHARACTERS_PER_CALL = 2**16


def _class_of_byte(byte: int) -> str:
    character = chr(byte)
    if not character.isascii():
        return "?"
    if character.isalpha():
        return "a"
    return "0" if character.isdigit() else "."


_CLASS_BY_BYTE = "".join(map(_class_of_byte, range(256))).encode()


def _slices(text: str) -> list[slice]:
    return [slice(start, start + _CHARACTERS_PER_CALL) for start in range(0, len(text), _CHARACTERS_PER_CALL)]


class TokenCountBound:
    """For a byte-level BPE tokenizer."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def min_tokens(self, text: str) -> int:
        """0 for a tokenizer of which too little is known."""
        pattern = word_pattern(self._backend)
        # A word vanishes if none of its characters has a token.
        may_drop_words = not all(map(self._has_token, string.ascii_letters + string.digits))
        if pattern is None or may_drop_words:
            return 0
        return max(self._min_words(text, pattern), self._min_tokens_by_bytes(text))

    def _has_token(self, character: str) -> bool:
        return self._backend.model.token_to_id(character) is not None

    @cached_property
    def _added_texts(self) -> list[str]:
        return [token.content for token in self._backend.get_added_tokens_decoder().values()]

    def _min_words(self, text: str, pattern: str) -> int:
        """Counts the words that end in an ASCII letter or digit. Each word is at least one token."""
        if pattern == ONE_WORD:
            return 0
        word_ends = [b"a.", b"a0", b"0.", b"0a"]
        if pattern != GPT2_WORDS:
            word_ends.append(b"0000")  # A word has at most three digits.

        def count_word_ends(part: str) -> int:
            classes = part.encode(errors="surrogatepass").translate(_CLASS_BY_BYTE)
            return sum(map(classes.count, word_ends))

        # What looks like a word's end within an added token is none, so as many are taken off as there could be.
        max_ends_in_added_token = max(map(count_word_ends, self._added_texts), default=0)
        first_characters = {added[0] for added in self._added_texts}
        num_words = 0
        for span in _slices(text):
            part = text[span]
            max_added_tokens = sum(map(part.count, first_characters))
            num_words += count_word_ends(part) - max_ends_in_added_token * max_added_tokens
        return num_words

    def _min_tokens_by_bytes(self, text: str) -> int:
        """If the longest token that holds some byte has n bytes, each such byte makes at least 1/n of a token."""
        counts = np.zeros(256, np.int64)
        for span in _slices(text):
            encoded = text[span].encode(errors="ignore")  # This leaves out TOKEN_BREAK.
            counts += np.bincount(np.frombuffer(encoded, np.uint8), minlength=256)
        return sum(int(counts[byte]) // length for byte, length in self._max_token_length_by_byte.items())

    @cached_property
    def _max_token_length_by_byte(self) -> dict[int, int]:
        """Without the bytes that have no token of their own, since those may be dropped."""
        by_character: dict[str, int] = {}
        for token in sorted(self._backend.get_vocab(with_added_tokens=False), key=len):
            by_character |= dict.fromkeys(token, len(token))
        by_byte = {
            byte: by_character[character] for character, byte in BYTE_BY_CHARACTER.items() if self._has_token(character)
        }
        for added in map(str.encode, self._added_texts):
            by_byte |= {byte: max(len(added), by_byte[byte]) for byte in added if byte in by_byte}
        return by_byte
