"""Text to token ids and back."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from glm_ray.api.chat.tags import TAGS
from glm_ray.api.tokenization.long_words import BYTE_BY_CHARACTER, CHARACTERS_BY_BYTE, LongWordEncoder
from glm_ray.api.tokenization.lower_bounds import TokenCountBound
from glm_ray.api.tokenization.splitter import TOKEN_BREAK, TextSplitter
from glm_ray.api.tokenization.token_cache import TokenCache, TokenIds
from glm_ray.config.checkpoint_files import read_text
from glm_ray.errors import DeploymentError

_CHARACTERS_PER_CALL = 2**16  # Tokenising takes some hundred bytes of memory for each.
_MAX_TOKENS_ADDED_BY_A_CUT = 64  # The halves of a word can take more tokens than the whole word.
_HUGE_TEXT_CHARACTERS = 2**21  # Tokenising such a text up to a limit may take seconds, so a lower bound is tried first.
_PLACEHOLDER_ID = 2**32 - 1


class TooManyTokensError(Exception):
    def __init__(self, at_least: int) -> None:
        super().__init__(f"The text has at least {at_least} tokens.")
        self.at_least = at_least


def _batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    batch, num_characters = [], 0
    for piece in pieces:
        batch.append(piece)
        num_characters += len(piece)
        if num_characters >= _CHARACTERS_PER_CALL:
            yield batch
            batch, num_characters = [], 0
    yield batch


def _special_tokens_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """What the post-processor puts before a text, and after it."""
    text = tokenizers.Encoding.merge([])
    text.pad(1, pad_id=_PLACEHOLDER_ID)
    token_ids = backend.post_process(text, add_special_tokens=True).ids
    if token_ids.count(_PLACEHOLDER_ID) != 1:
        raise ValueError("its post_processor should use the text exactly once")
    position = token_ids.index(_PLACEHOLDER_ID)
    return token_ids[:position], token_ids[position + 1 :]


class Tokenizer:
    """Gives the same ids as the tokenizers library, but caches pieces of texts, and can stop at a limit."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        added_tokens = backend.get_added_tokens_decoder()
        self.tag_ids = {token.content: token_id for token_id, token in added_tokens.items() if token.content in TAGS}
        # Tags never count as special, since the parser must see them even when special tokens are skipped.
        self.special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        self.special_ids -= set(self.tag_ids.values())
        self._added_ids = set(added_tokens)
        self._special_tokens_around = _special_tokens_around(backend)
        self.highest_id = max(chain(backend.get_vocab().values(), *self._special_tokens_around), default=0)
        self._int_objects = list(range(self.highest_id + 1))

        self._splitter = TextSplitter(backend)
        self._cache = TokenCache()
        self._long_words = LongWordEncoder.for_model(backend.model)
        self._token_count_bound = TokenCountBound(backend) if self._long_words else None

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            return cls(tokenizers.Tokenizer.from_str(text))
        except Exception as error:  # The library raises no narrower class.
            raise DeploymentError(f"Can't read {path}: {error}") from None

    @classmethod
    def stand_in(cls, vocab_size: int) -> Self:
        """For random weights: text becomes its bytes, and every other id reads as its own number."""
        tokens = [*CHARACTERS_BY_BYTE, *(f"Ġ{number}" for number in range(256, vocab_size))]
        backend = tokenizers.Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        return cls(backend)

    def encode(
        self, text: str, add_special_tokens: bool, max_tokens: int = sys.maxsize, salt: bytes = b""
    ) -> list[int]:
        """Reuses the pieces of earlier texts with this salt. Raises TooManyTokensError soon after `max_tokens`."""
        return self.encode_parts([text], add_special_tokens, max_tokens, salt)[0]

    def encode_parts(
        self, texts: list[str], add_special_tokens: bool, max_tokens: int, salt: bytes
    ) -> tuple[list[int], list[int]]:
        """As `encode`, for a text with gaps that no token spans. It also gives the number of ids before each gap."""
        if sum(map(len, texts)) > _HUGE_TEXT_CHARACTERS and self._token_count_bound:
            min_tokens = sum(map(self._token_count_bound.min_tokens, texts))
            if min_tokens > max_tokens:
                raise TooManyTokensError(min_tokens)
        ids_before, ids_after = self._special_tokens_around if add_special_tokens else ([], [])
        token_ids = list(ids_before)
        new: dict[str, TokenIds] = {}
        ends = []
        for text in texts:
            for batch in _batches(self._splitter.pieces(text)):
                self._add_batch(batch, token_ids, new, max_tokens, salt)
                if len(token_ids) + len(ids_after) > max_tokens:
                    raise TooManyTokensError(len(token_ids) + len(ids_after))
            ends.append(len(token_ids))
        self._cache.keep(salt, new)
        token_ids += ids_after
        return token_ids, ends[:-1]

    def _add_batch(
        self, batch: list[str], token_ids: list[int], new: dict[str, TokenIds], max_tokens: int, salt: bytes
    ) -> None:
        """Appends its ids to `token_ids`, and adds the pieces that were not cached to `new`."""
        cached = self._cache.find(salt, batch)
        missing = [piece for piece in batch if piece not in cached and piece not in new]
        new |= self._encode_pieces([piece for piece in missing if not self._is_long(piece)])
        for piece in batch:
            if piece in cached:
                token_ids += cached[piece]
                continue
            if piece not in new:  # A long piece waits until here, where it is known how many tokens it may have.
                new[piece] = self._encode_long_piece(piece, len(token_ids), max_tokens)
            token_ids += new[piece]

    def _encode_pieces(self, pieces: list[str]) -> dict[str, TokenIds]:
        """Uses the library's batch call, which is the one that lets other threads run meanwhile."""
        if not pieces:
            return {}
        parts_by_piece = {piece: piece.split(TOKEN_BREAK) for piece in pieces}
        all_parts = list({part for parts in parts_by_piece.values() for part in parts})
        encodings = self.backend.encode_batch_fast(all_parts, add_special_tokens=False)
        ids_by_part = {part: self._interned(encoding.ids) for part, encoding in zip(all_parts, encodings, strict=True)}
        return {
            piece: tuple(chain.from_iterable(ids_by_part[part] for part in parts))
            for piece, parts in parts_by_piece.items()
        }

    def _interned(self, token_ids: Iterable[int]) -> TokenIds:
        """Making an int object for each token of a long history, and freeing it, would take milliseconds a turn."""
        return tuple(map(self._int_objects.__getitem__, token_ids))

    def _is_long(self, piece: str) -> bool:
        return len(piece) > _CHARACTERS_PER_CALL or self._splitter.is_long_word(piece)

    def _encode_long_piece(self, piece: str, num_tokens_before: int, max_tokens: int) -> TokenIds:
        if self._long_words and self._splitter.is_long_word(piece):
            return self._interned(self._long_words.encode(piece, max_tokens - num_tokens_before))
        # It has to be tokenised whole, which takes much memory. So it is first counted in slices.
        min_tokens = num_tokens_before
        counts_by_part: dict[str, int] = {}
        for start in range(0, len(piece), _CHARACTERS_PER_CALL):
            part = piece[start : start + _CHARACTERS_PER_CALL]
            if part not in counts_by_part:
                counts_by_part[part] = len(self._encode_pieces([part])[part])
            min_tokens += counts_by_part[part] - _MAX_TOKENS_ADDED_BY_A_CUT
            if min_tokens > max_tokens:
                raise TooManyTokensError(min_tokens)
        return self._encode_pieces([piece])[piece]

    def token_bytes(self, token_id: int) -> bytes:
        """Possibly part of a character. Empty for the ids that the output head has and the tokenizer lacks."""
        token = self.backend.id_to_token(token_id)
        if token is None:
            return b""
        if token_id in self._added_ids:
            return token.encode()
        if isinstance(self.backend.decoder, decoders.ByteLevel) and set(token) <= BYTE_BY_CHARACTER.keys():
            return bytes(BYTE_BY_CHARACTER[character] for character in token)
        return self.backend.decode([token_id]).encode()


class Detokenizer:
    """Gives out text a token at a time, holding back a character until its last byte has come."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._backend = tokenizer.backend
        self._skipped_ids = tokenizer.special_ids if skip_special_tokens else set()
        self._stream = decoders.DecodeStream(skip_special_tokens=False)
        self._held_ids: list[int] = []

    def push(self, token_id: int) -> str:
        if token_id in self._skipped_ids:
            return ""
        text = self._stream.step(self._backend, token_id)
        if text:
            self._held_ids.clear()
        else:
            self._held_ids.append(token_id)
        return text or ""

    def flush(self) -> str:
        """What is still held at the end; an unfinished character comes out as U+FFFD."""
        return self._backend.decode(self._held_ids, skip_special_tokens=False)
