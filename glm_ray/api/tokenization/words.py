"""How a byte-level tokenizer splits text into words, for the patterns that we know.

None of them looks back, and each looks ahead only from white space. So text that begins where a word does is split as
it would be within the whole, and so is text that ends with a word that is not white space.
"""

import json
import string
from collections.abc import Iterator
from functools import cache

import numpy as np
import regex
import tokenizers
from tokenizers import normalizers, pre_tokenizers

GLM_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SINGLE_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"  # then GPT-2's
ONE_WORD = r"(?s).+"
_PLANE = 2**16  # code points
_KIND_OF_BYTE = bytes(
    ord("?" if byte > 127 else "a" if chr(byte).isalpha() else "0" if chr(byte).isdigit() else ".")
    for byte in range(256)
)


def word_pattern(backend: tokenizers.Tokenizer) -> str | None:
    """What splits the text between added tokens into words. None if the tokenizer has another way, or does more."""
    added = backend.get_added_tokens_decoder().values()
    if backend.normalizer is not None or backend.pre_tokenizer is None:
        return None
    if any(token.lstrip or token.rstrip or token.single_word for token in added):
        return None
    described = json.loads(backend.pre_tokenizer.__getstate__())
    glm = {"type": "Split", "pattern": {"Regex": GLM_WORDS}, "behavior": "Isolated", "invert": False}
    match described.get("pretokenizers", [described]):
        case [*splits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]:
            return ONE_WORD if not splits else GLM_WORDS if splits == [glm] else None
        case [*splits, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            digits = {"type": "Digits", "individual_digits": True}
            return _GPT2_WORDS if not splits else _SINGLE_DIGITS if splits == [digits] else None
    return None


def fewest_words(text: str, pattern: str, added_tokens: list[str]) -> int:
    """Counts, quickly, those that end in an ASCII letter or digit. What looks so within an added token is taken off."""
    if pattern == ONE_WORD:
        return 0
    signs = [b"a.", b"a0", b"0.", b"0a"]
    if pattern != _GPT2_WORDS:
        signs.append(b"0000")  # a word has at most three digits

    def count_ends(part: str) -> int:
        return sum(map(part.encode(errors="surrogatepass").translate(_KIND_OF_BYTE).count, signs))

    ends_in_a_token, firsts = max(map(count_ends, added_tokens), default=0), {token[0] for token in added_tokens}
    slices = (text[start : start + _PLANE] for start in range(0, len(text), _PLANE))
    return sum(count_ends(part) - ends_in_a_token * sum(map(part.count, firsts)) for part in slices)


@cache
def _stand_ins(plane: int, pattern: str) -> np.ndarray:
    """For each code point of a plane, an ASCII character that the pattern treats alike.

    The library is asked, since it knows another version of Unicode than Python does.
    """
    first = plane * _PLANE
    characters = "".join(chr(code) for code in range(first, first + _PLANE) if not 0xD800 <= code < 0xE000)
    members = {
        stand_in: normalizers.Replace(tokenizers.Regex(f"[^{kind}]+"), "").normalize_str(characters)
        for stand_in, kind in (("x", r"\p{L}"), ("0", r"\p{N}"), ("\t", r"\s"))
    }
    if pattern == _SINGLE_DIGITS:  # that step has yet another version
        parts = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("xx".join(characters))
        members["0"] += "".join(part for part, _ in parts if len(part) == 1)
    table = np.full(_PLANE, ord("!"), np.uint8)
    for stand_in, own in members.items():
        table[[ord(character) - first for character in own]] = ord(stand_in)
    if plane == 0:
        table[:128] = range(128)
        table[ord("\N{LATIN SMALL LETTER LONG S}")] = ord("S")  # matches an s if case is ignored
    return table


def _in_ascii(text: str, pattern: str) -> str:
    if text.isascii():
        return text
    slices = []
    for start in range(0, len(text), _PLANE):
        codes = np.frombuffer(text[start : start + _PLANE].encode("utf-32-le"), np.uint32)
        table = np.concatenate([_stand_ins(plane, pattern) for plane in range(codes.max() // _PLANE + 1)])
        slices.append(table.take(codes).tobytes().decode())
    return "".join(slices)


def between_words(text: str, pattern: str, max_characters: int) -> Iterator[str]:
    """Cuts a text that has no added tokens. A piece of more than `max_characters` is a single word."""
    word, outline, start = regex.compile(pattern), _in_ascii(text, pattern), 0
    while start < len(text):
        # What follows can change the last two words.
        words = word.findall(outline, start, start + max_characters, concurrent=False)[:-2]
        while words and not words[-1].strip(string.whitespace):
            words.pop()
        length = sum(map(len, words)) or len(next(word.finditer(outline, start, concurrent=True))[0])
        yield text[start : start + length]
        start += length
