"""Prompts of an exact length, made of tokens that the server's own tokenizer has produced."""

import random
import string
from itertools import cycle
from typing import Self

import msgspec

from glm_ray.errors import CommandError
from glm_ray.tools.bench.server import Server

_PIECES, _WORDS_IN_A_PIECE = 32, 40  # short pieces, since a server may refuse to tokenise past its context
_ALPHABETS = [string.ascii_lowercase] * 4 + [
    string.ascii_letters,
    string.digits + string.punctuation,
    "".join(map(chr, range(0x4E00, 0x5E00))),
]


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class Prompts:
    """Never seeded: a second run would find the first one's prompts cached."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids, distinct = token_ids, list(set(token_ids))
        self._first_ids = cycle(random.sample(distinct, len(distinct)))

    @classmethod
    async def ask(cls, server: Server, model: str) -> Self:
        token_ids = []
        for _ in range(_PIECES):
            alphabets = random.choices(_ALPHABETS, k=_WORDS_IN_A_PIECE)
            text = " ".join("".join(random.choices(alphabet, k=random.randint(1, 6))) for alphabet in alphabets)
            body = {"model": model, "prompt": text, "add_special_tokens": False}
            token_ids += (await server.json("/tokenize", body, _Tokenized)).tokens
        if len(set(token_ids)) < 2:
            raise CommandError(f"{server.url}/tokenize turns all text into one token, so no prompt could be cold.")
        return cls(token_ids)

    def cold(self, length: int) -> list[int]:
        """A prompt with a new first token, so that no prefix of it is cached, until every token has been first."""
        return [next(self._first_ids), *random.choices(self._token_ids, k=length - 1)]
