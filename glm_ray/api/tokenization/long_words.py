"""Byte-level BPE of a word of any length, in little memory, and no further than a limit.

Tokens are a word's BPE exactly if every two neighbours are the BPE of their own bytes. So the word is merged a window
at a time, and each window begins with a token of the one before. If it makes that token again, the two fit.
"""

import codecs
from array import array
from typing import Self

import tokenizers
from tokenizers import models, pre_tokenizers

_WINDOW_BYTES = 2**14
_OVERLAP = 16  # one part in so many is merged again with the next window


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others, in order, from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = [byte for byte in range(256) if chr(byte) not in printable]
    return printable | dict(zip(alphabet[len(printable) :], others, strict=True))


BYTE_OF = _byte_of_character()
_SPELLING = "".join(sorted(BYTE_OF, key=BYTE_OF.__getitem__))


class LongWordEncoder:
    def __init__(self, model: models.BPE, dropped_bytes: bytes) -> None:
        self._merger, self._dropped_bytes = tokenizers.Tokenizer(model), dropped_bytes

    @classmethod
    def of(cls, model: models.Model) -> Self | None:
        """None for a model that does more than merge bytes."""
        if not isinstance(model, models.BPE):
            return None
        if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
            return None
        unknown = bytes(byte for character, byte in BYTE_OF.items() if model.token_to_id(character) is None)
        if unknown and (model.unk_token or model.byte_fallback or model.ignore_merges):
            return None
        return cls(model, unknown)

    def encode(self, word: str, max_tokens: int) -> "array[int]":
        """If the word has more tokens than that, possibly only its first ones, which are more too."""
        data, window_bytes = word.encode().translate(None, self._dropped_bytes), _WINDOW_BYTES
        while (token_ids := self._in_windows(data, window_bytes, max_tokens)) is None:
            window_bytes *= 4
        return token_ids

    def _in_windows(self, data: bytes, window_bytes: int, max_tokens: int) -> "array[int] | None":
        """None if two windows don't fit."""
        token_ids, start, expected_id = array("I"), 0, None
        merged: dict[bytes, array[int]] = {}  # a word this long often repeats itself
        while len(token_ids) <= max_tokens:
            window = data[start : start + window_bytes]
            if window not in merged:
                spelt, _ = codecs.charmap_decode(window, "strict", _SPELLING)
                merged[window] = array("I", self._merger.encode_batch_fast([spelt])[0].ids)
            own = merged[window][:]
            # A lone token may have been looked up, not merged.
            if expected_id is not None and (own[0] != expected_id or len(own) == 1):
                return None
            if start + window_bytes >= len(data):
                return token_ids + own
            kept_bytes = window_bytes
            while window_bytes - kept_bytes < window_bytes // _OVERLAP:
                expected_id = own.pop()
                kept_bytes -= len(self._merger.id_to_token(expected_id) or "")
            if not own:
                return None
            token_ids += own
            start += kept_bytes
        return token_ids
