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
_OVERLAP_DIVISOR = 16  # The last sixteenth of a window is merged again with the next one.


def _byte_by_character() -> dict[str, int]:
    """A byte-level vocabulary writes printable bytes as themselves, and the others, in order, from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = [byte for byte in range(256) if chr(byte) not in printable]
    return printable | dict(zip(alphabet[len(printable) :], others, strict=True))


BYTE_BY_CHARACTER = _byte_by_character()
CHARACTERS_BY_BYTE = "".join(sorted(BYTE_BY_CHARACTER, key=BYTE_BY_CHARACTER.__getitem__))


class LongWordEncoder:
    def __init__(self, model: models.BPE, dropped_bytes: bytes) -> None:
        self._bpe = tokenizers.Tokenizer(model)
        self._dropped_bytes = dropped_bytes  # that the vocabulary lacks

    @classmethod
    def for_model(cls, model: models.Model) -> Self | None:
        """None for a model that does more than merge bytes."""
        if not isinstance(model, models.BPE):
            return None
        if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
            return None
        unknown_bytes = bytes(
            byte for character, byte in BYTE_BY_CHARACTER.items() if model.token_to_id(character) is None
        )
        if unknown_bytes and (model.unk_token or model.byte_fallback or model.ignore_merges):
            return None
        return cls(model, unknown_bytes)

    def encode(self, word: str, max_tokens: int) -> "array[int]":
        """May stop early, once it has more than `max_tokens`."""
        word_bytes = word.encode().translate(None, self._dropped_bytes)
        window_bytes = _WINDOW_BYTES
        while (token_ids := self._encode_in_windows(word_bytes, window_bytes, max_tokens)) is None:
            window_bytes *= 4
        return token_ids

    def _encode_in_windows(self, word: bytes, window_bytes: int, max_tokens: int) -> "array[int] | None":
        """None if two windows don't fit together."""
        token_ids = array("I")
        ids_by_window: dict[bytes, array[int]] = {}  # A word this long often repeats itself.
        start = 0
        expected_first_id = None
        while len(token_ids) <= max_tokens:
            window = word[start : start + window_bytes]
            if window not in ids_by_window:
                characters, _ = codecs.charmap_decode(window, "strict", CHARACTERS_BY_BYTE)
                ids_by_window[window] = array("I", self._bpe.encode_batch_fast([characters])[0].ids)
            window_ids = ids_by_window[window][:]
            # A lone token proves nothing: it may have been looked up in the vocabulary, and not merged.
            if expected_first_id is not None and (window_ids[0] != expected_first_id or len(window_ids) == 1):
                return None
            if start + window_bytes >= len(word):
                return token_ids + window_ids
            overlap_bytes = 0
            while overlap_bytes < window_bytes // _OVERLAP_DIVISOR:
                expected_first_id = window_ids.pop()
                overlap_bytes += len(self._bpe.id_to_token(expected_first_id) or "")
            if not window_ids:
                return None
            token_ids += window_ids
            start += window_bytes - overlap_bytes
        return token_ids
