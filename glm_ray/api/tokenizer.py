"""Text to token ids and back."""

from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from glm_ray.api.tags import TAGS
from glm_ray.errors import DeploymentError


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others, in order, from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = [byte for byte in range(256) if chr(byte) not in printable]
    return printable | dict(zip(alphabet[len(printable) :], others, strict=True))


_BYTE_OF = _byte_of_character()
_PARTS_AT_ONCE = 1024
_TOKENS_LOST_IN_A_CUT = 1024  # a word that is cut off can take more tokens than the whole word
# No token spans this character, which is itself left out. It is half of a surrogate pair, so no request can hold it.
CUT = "\udfff"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        added = backend.get_added_tokens_decoder()
        self.tag_ids = {token.content: token_id for token_id, token in added.items() if token.content in TAGS}
        self.special_ids = {token_id for token_id, token in added.items() if token.special} - {*self.tag_ids.values()}
        self._added_ids = set(added)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        try:
            return cls(tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))
        except Exception as error:  # the library raises no narrower class
            raise DeploymentError(f"Can't read {path}: {error}") from None

    @classmethod
    def stand_in(cls, vocab_size: int) -> Self:
        """For random weights: text becomes its bytes, and every other id reads as its own number."""
        pieces = sorted(_BYTE_OF, key=_BYTE_OF.__getitem__) + [f"Ġ{number}" for number in range(256, vocab_size)]
        backend = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        return cls(backend)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The batch call is the one that lets other threads run meanwhile."""
        first, *rest = text.split(CUT)
        token_ids = self.backend.encode_batch_fast([first], add_special_tokens=add_special_tokens)[0].ids
        for start in range(0, len(rest), _PARTS_AT_ONCE):
            for part in self.backend.encode_batch_fast(rest[start : start + _PARTS_AT_ONCE], add_special_tokens=False):
                token_ids += part.ids
        return token_ids

    def far_exceeds(self, text: str, most_tokens: int) -> bool:
        """Looks at ever longer beginnings, since tokenising takes about 100 bytes of memory per character."""
        characters = 8 * most_tokens
        while characters < len(text):
            if len(self.encode(text[:characters], add_special_tokens=False)) > most_tokens + _TOKENS_LOST_IN_A_CUT:
                return True
            characters *= 2
        return False

    def token_bytes(self, token_id: int) -> bytes:
        """Possibly part of a character. Empty for the ids that the output head has and the tokenizer lacks."""
        piece = self.backend.id_to_token(token_id)
        if piece is None or token_id in self._added_ids:
            return (piece or "").encode()
        if isinstance(self.backend.decoder, decoders.ByteLevel) and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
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
