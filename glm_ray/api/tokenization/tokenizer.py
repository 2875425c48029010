"""Text to token ids and back."""

import string
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from glm_ray.api.chat.tags import TAGS
from glm_ray.api.tokenization.long_words import BYTE_OF, LongWordEncoder
from glm_ray.api.tokenization.splitter import TOKEN_BREAK, TextSplitter
from glm_ray.api.tokenization.token_cache import TokenCache, TokenIds
from glm_ray.api.tokenization.words import fewest_words, word_pattern
from glm_ray.config.model_files import read_text
from glm_ray.errors import DeploymentError

_CHARACTERS_AT_ONCE = 2**16  # tokenising takes some hundred bytes of memory for each
_TOKENS_ADDED_BY_A_CUT = 64  # the halves of a word can take more tokens than the whole word
_HUGE_TEXT = 2**21  # characters; reaching a limit may take seconds, so a lower bound is tried first
_NO_ID = 2**32 - 1


class TooManyTokensError(Exception):
    def __init__(self, at_least: int) -> None:
        super().__init__(f"The text has at least {at_least} tokens.")
        self.at_least = at_least


def _batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece)
        if characters >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch


def _special_tokens_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """What the post-processor puts before a text, and after it."""
    text = tokenizers.Encoding.merge([])
    text.pad(1, pad_id=_NO_ID)
    token_ids = backend.post_process(text, add_special_tokens=True).ids
    if token_ids.count(_NO_ID) != 1:
        raise ValueError("its post_processor should use the text exactly once")
    place = token_ids.index(_NO_ID)
    return token_ids[:place], token_ids[place + 1 :]


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        added = backend.get_added_tokens_decoder()
        self.tag_ids = {token.content: token_id for token_id, token in added.items() if token.content in TAGS}
        self.special_ids = {token_id for token_id, token in added.items() if token.special} - {*self.tag_ids.values()}
        self._added_ids = set(added)
        self._splitter, self._long_words, self._cache = (
            TextSplitter(backend),
            LongWordEncoder.of(backend.model),
            TokenCache(),
        )
        self._special_tokens_around = _special_tokens_around(backend)
        self.highest_id = max(chain(backend.get_vocab().values(), *self._special_tokens_around), default=0)
        self._ids = list(range(self.highest_id + 1))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            return cls(tokenizers.Tokenizer.from_str(text))
        except Exception as error:  # the library raises no narrower class
            raise DeploymentError(f"Can't read {path}: {error}") from None

    @classmethod
    def stand_in(cls, vocab_size: int) -> Self:
        """For random weights: text becomes its bytes, and every other id reads as its own number."""
        pieces = sorted(BYTE_OF, key=BYTE_OF.__getitem__) + [f"Ġ{number}" for number in range(256, vocab_size)]
        backend = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        return cls(backend)

    def encode(
        self, text: str, add_special_tokens: bool, max_tokens: int = sys.maxsize, salt: bytes = b""
    ) -> list[int]:
        """Reuses the pieces of earlier texts with this salt. Raises TooManyTokensError soon after `max_tokens`."""
        if len(text) > _HUGE_TEXT and (count := self._fewest_tokens(text)) > max_tokens:
            raise TooManyTokensError(count)
        before, after = self._special_tokens_around if add_special_tokens else ([], [])
        token_ids = list(before)
        fresh: dict[str, TokenIds] = {}
        for batch in _batches(self._splitter.pieces(text)):
            known = self._cache.find(salt, batch)
            missing = [piece for piece in batch if piece not in known and piece not in fresh]
            fresh |= self._encode_afresh([piece for piece in missing if not self._is_long(piece)])
            for piece in batch:
                if piece not in known and piece not in fresh:
                    fresh[piece] = self._encode_long(piece, len(token_ids), max_tokens)
                token_ids += known[piece] if piece in known else fresh[piece]
            if (count := len(token_ids) + len(after)) > max_tokens:
                raise TooManyTokensError(count)
        self._cache.keep(salt, fresh)
        token_ids += after
        return token_ids

    def _fewest_tokens(self, text: str) -> int:
        if not self._long_words or not (pattern := word_pattern(self.backend)):
            return 0
        if None in map(self.backend.model.token_to_id, string.ascii_letters + string.digits):  # a word may vanish
            return 0
        added = self.backend.get_added_tokens_decoder().values()
        return max(fewest_words(text, pattern, [token.content for token in added]), self._fewest_by_bytes(text))

    def _fewest_by_bytes(self, text: str) -> int:
        """A byte makes at least so much of a token as it does of the longest that holds it."""
        counts = np.zeros(256, np.int64)
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            part = text[start : start + _CHARACTERS_AT_ONCE].encode(errors="ignore")  # without cuts
            counts += np.bincount(np.frombuffer(part, np.uint8), minlength=256)
        return sum(int(counts[byte]) // length for byte, length in self._longest_by_byte.items())

    @cached_property
    def _longest_by_byte(self) -> dict[int, int]:
        """Without bytes that have no token of their own, and so may be dropped."""
        longest: dict[str, int] = {}
        for piece in sorted(self.backend.get_vocab(with_added_tokens=False), key=len):
            longest |= dict.fromkeys(piece, len(piece))
        has_token = self.backend.model.token_to_id
        by_byte = {byte: longest[letter] for letter, byte in BYTE_OF.items() if has_token(letter) is not None}
        for added in map(self.token_bytes, self._added_ids):
            by_byte |= {byte: max(len(added), by_byte[byte]) for byte in added if byte in by_byte}
        return by_byte

    def _encode_afresh(self, pieces: list[str]) -> dict[str, TokenIds]:
        """The batch call is the one that lets other threads run meanwhile."""
        if not pieces:
            return {}
        split = {piece: piece.split(TOKEN_BREAK) for piece in pieces}
        parts = list({part for own in split.values() for part in own})
        encodings = self.backend.encode_batch_fast(parts, add_special_tokens=False)
        ids_of = {part: self._shared(encoding.ids) for part, encoding in zip(parts, encodings, strict=True)}
        return {piece: tuple(chain.from_iterable(map(ids_of.__getitem__, own))) for piece, own in split.items()}

    def _shared(self, token_ids: Iterable[int]) -> TokenIds:
        """Making an int object for each token of a long history, and freeing it, would take milliseconds a turn."""
        return tuple(map(self._ids.__getitem__, token_ids))

    def _is_long(self, piece: str) -> bool:
        return len(piece) > _CHARACTERS_AT_ONCE or self._splitter.is_long_word(piece)

    def _encode_long(self, piece: str, count: int, max_tokens: int) -> TokenIds:
        """`count` tokens come before it. If it has to be tokenised whole, it is first counted in slices."""
        if self._long_words and self._splitter.is_long_word(piece):
            return self._shared(self._long_words.encode(piece, max_tokens - count))
        counts: dict[str, int] = {}
        for start in range(0, len(piece), _CHARACTERS_AT_ONCE):
            part = piece[start : start + _CHARACTERS_AT_ONCE]
            if part not in counts:
                counts[part] = len(self._encode_afresh([part])[part])
            count += counts[part] - _TOKENS_ADDED_BY_A_CUT
            if count > max_tokens:
                raise TooManyTokensError(count)
        return self._encode_afresh([piece])[piece]

    def token_bytes(self, token_id: int) -> bytes:
        """Possibly part of a character. Empty for the ids that the output head has and the tokenizer lacks."""
        piece = self.backend.id_to_token(token_id)
        if piece is None or token_id in self._added_ids:
            return (piece or "").encode()
        if isinstance(self.backend.decoder, decoders.ByteLevel) and set(piece) <= BYTE_OF.keys():
            return bytes(BYTE_OF[character] for character in piece)
        return self.backend.decode([token_id]).encode()


class Detokenizer:
    """Gives out text a token at a time, holding back a character until its last byte has come."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._backend, self._skipped = tokenizer.backend, tokenizer.special_ids if skip_special_tokens else set()
        self._stream = decoders.DecodeStream(skip_special_tokens=False)
        self._held: list[int] = []

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        text = self._stream.step(self._backend, token_id)
        if text:
            self._held.clear()
        else:
            self._held.append(token_id)
        return text or ""

    def flush(self) -> str:
        """What is still held at the end; an unfinished character comes out as U+FFFD."""
        return self._backend.decode(self._held, skip_special_tokens=False)
