"""Tokenizers of many kinds, trained on the spot, and texts that try to trip them up."""

import random
from functools import cache
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from glm_ray.api.chat.tags import TAGS
from glm_ray.api.tokenization.splitter import TOKEN_BREAK
from glm_ray.api.tokenization.words import GLM_WORDS

ROLES = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "/nothink"]
_SCRAPS = [*ROLES, *TAGS, "<|", "|>", "<|user", "<", ">", "ab", "bc", "abc", "x", "_", "Hello", "the", "'s", "'LL", "'"]
_SCRAPS += [" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\x1c", "\x85", "\u3000", "\x04", ",", ".", "...", "="]
_SCRAPS += ["'ll", "'re", "'\u017f", "1", "2024", "\u00b2", "你好", "世界", "\u3002", "\uff0c"]
_SCRAPS += ["😀", "é", "\u0301", "\u017f", "\u03a3", "\u2581"]
_SCRAPS += ["\U00011de0", "\U000323b0", "\U0001e5f1", "\u1c89"]  # digits and letters that only late Unicodes know
SMOL = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")


def odd_text(choose: random.Random, scraps: int, has_breaks: bool = True) -> str:
    chosen = choose.sample([*_SCRAPS, TOKEN_BREAK] if has_breaks else _SCRAPS, choose.randint(2, 24))
    return "".join(choose.choices(chosen, k=scraps))


def long_runs(choose: random.Random, runs: int) -> str:
    return "".join(odd_text(choose, choose.randint(1, 2)) * choose.choice([1, 2, 3, 50, 301]) for _ in range(runs))


def fresh_ids(backend: Tokenizer, text: str) -> list[int]:
    return [token for part in text.split(TOKEN_BREAK) for token in backend.encode(part, add_special_tokens=False).ids]


def _trained(pre_tokenizer, normalizer=None, model=None, trainer=None) -> Tokenizer:
    choose = random.Random(0)
    texts = [odd_text(choose, 100, has_breaks=False) for _ in range(300)] + [
        character * 64 for character in "a =\n你"
    ] * 50
    texts += Path(__file__).read_text().splitlines()
    tokenizer = Tokenizer(model or models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainer or trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _split(pattern: str):
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _glm(normalizer=None) -> Tokenizer:
    return _trained(_split(GLM_WORDS), normalizer, models.BPE(ignore_merges=True))


def _word_pieces() -> Tokenizer:
    trainer = trainers.WordPieceTrainer(vocab_size=1000, special_tokens=["[UNK]"], show_progress=False)
    model = models.WordPiece(unk_token="[UNK]")
    return _trained(pre_tokenizers.BertPreTokenizer(), normalizers.BertNormalizer(), model, trainer)


TOKENIZER_KINDS = {
    "glm": _glm,
    "gpt2": lambda: _trained(pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "digits": lambda: _trained(
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)])
    ),
    "no words": lambda: _trained(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
    "prefix space": lambda: _trained(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "pairs": lambda: _trained(_split(r"[\s\S]{1,2}")),
    "normalised": lambda: _glm(
        normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()])
    ),
    "prepended": lambda: _trained(
        None, normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    ),
    "metaspace first": lambda: _trained(pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "metaspace always": lambda: _trained(pre_tokenizers.Metaspace(prepend_scheme="always")),
    "word pieces": _word_pieces,
} | ({"smol": lambda: Tokenizer.from_file(SMOL)} if isinstance(SMOL, str) else {})


@cache
def _source(kind: str) -> str:
    return TOKENIZER_KINDS[kind]().to_str()


def make_backend(kind: str = "glm", added: list[AddedToken] | None = None) -> Tokenizer:
    """By default with GLM's added tokens."""
    backend = Tokenizer.from_str(_source(kind))
    usual = [AddedToken(text, special=text in ROLES, normalized=False) for text in [*ROLES, *TAGS]]
    backend.add_tokens(usual if added is None else added)
    return backend


def odd_tokens(choose: random.Random) -> list[AddedToken]:
    texts = [*ROLES, "<think>", "<|", "|>", "><", "ab", "bc", "abc", "x", "Hello", " the", "x ", "x,", "\nx", "'s"]
    odds = choose.choice([0, 0.1, 0.4])
    return [
        AddedToken(text, **{flag: choose.random() < odds for flag in ("lstrip", "rstrip", "single_word", "normalized")})
        for text in choose.sample(texts, choose.randint(1, 10))
    ]


def wrap(backend: Tokenizer, template: str) -> None:
    special = [(text, backend.token_to_id(text)) for text in ROLES]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=special)
