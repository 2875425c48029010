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
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# GPT-2's words, after a step that makes each digit a word of its own.
_SINGLE_DIGIT_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
ONE_WORD = r"(?s).+"
_GLM_SPLIT_STEP = {"type": "Split", "pattern": {"Regex": GLM_WORDS}, "behavior": "Isolated", "invert": False}
_SINGLE_DIGITS_STEP = {"type": "Digits", "individual_digits": True}
_PLANE_CODE_POINTS = 2**16
_CHARACTERS_PER_CALL = 2**16


def word_pattern(backend: tokenizers.Tokenizer) -> str | None:
    """What splits the text between added tokens into words. None if the tokenizer has another way, or does more."""
    added_tokens = backend.get_added_tokens_decoder().values()
    if backend.normalizer is not None or backend.pre_tokenizer is None:
        return None
    if any(token.lstrip or token.rstrip or token.single_word for token in added_tokens):
        return None
    description = json.loads(backend.pre_tokenizer.__getstate__())
    match description.get("pretokenizers", [description]):
        case [*earlier_steps, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}]:
            if not earlier_steps:
                return GPT2_WORDS if use_regex else ONE_WORD
            if earlier_steps == [_GLM_SPLIT_STEP] and not use_regex:
                return GLM_WORDS
            if earlier_steps == [_SINGLE_DIGITS_STEP] and use_regex:
                return _SINGLE_DIGIT_WORDS
    return None


@cache
def _ascii_equivalents(plane: int, pattern: str) -> np.ndarray:
    """For each code point of a Unicode plane, an ASCII character that the pattern treats alike.

    The tokenizers library classifies them, since it knows another version of Unicode than Python does.
    """
    first_code = plane * _PLANE_CODE_POINTS
    codes = range(first_code, first_code + _PLANE_CODE_POINTS)
    characters = "".join(chr(code) for code in codes if not 0xD800 <= code < 0xE000)  # without surrogates
    by_equivalent = {
        equivalent: normalizers.Replace(tokenizers.Regex(f"[^{character_class}]+"), "").normalize_str(characters)
        for equivalent, character_class in (("x", r"\p{L}"), ("0", r"\p{N}"), ("\t", r"\s"))
    }
    if pattern == _SINGLE_DIGIT_WORDS:  # The step that splits off digits has yet another version of Unicode.
        parts = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("xx".join(characters))
        by_equivalent["0"] += "".join(part for part, _ in parts if len(part) == 1)
    table = np.full(_PLANE_CODE_POINTS, ord("!"), np.uint8)
    for equivalent, members in by_equivalent.items():
        table[[ord(character) - first_code for character in members]] = ord(equivalent)
    if plane == 0:
        table[:128] = range(128)
        table[ord("\N{LATIN SMALL LETTER LONG S}")] = ord("S")  # It matches an s where case is ignored.
    return table


def _ascii_outline(text: str, pattern: str) -> str:
    """A text of the same length, which the pattern splits in the same places."""
    if text.isascii():
        return text
    parts = []
    for start in range(0, len(text), _CHARACTERS_PER_CALL):
        codes = np.frombuffer(text[start : start + _CHARACTERS_PER_CALL].encode("utf-32-le"), np.uint32)
        num_planes = codes.max() // _PLANE_CODE_POINTS + 1
        table = np.concatenate([_ascii_equivalents(plane, pattern) for plane in range(num_planes)])
        parts.append(table.take(codes).tobytes().decode())
    return "".join(parts)


def split_between_words(text: str, pattern: str, max_characters: int) -> Iterator[str]:
    """For a text that has no added tokens. A piece of more than `max_characters` is a single word."""
    word = regex.compile(pattern)
    outline = _ascii_outline(text, pattern)
    start = 0
    while start < len(text):
        # The text after this window can change its last two words.
        words = word.findall(outline, start, start + max_characters, concurrent=False)[:-2]
        while words and not words[-1].strip(string.whitespace):
            words.pop()
        if not words:  # The next word may be of any length, so this search lets other threads run.
            words = [next(word.finditer(outline, start, concurrent=True))[0]]
        length = sum(map(len, words))
        yield text[start : start + length]
        start += length
