"""Reuse and limits never change the ids. SmolLM2's tokenizer is tried too if the hub's cache has it."""

import functools
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from starlette.testclient import TestClient

from benchmarks import turns
from glm_ray.api.http.keys import KEYS_VARIABLE, ApiKeys
from glm_ray.api.http.routes import create_app
from glm_ray.api.tokenization import long_words, splitter
from glm_ray.api.tokenization.splitter import TOKEN_BREAK
from glm_ray.api.tokenization.token_cache import TokenCache
from glm_ray.api.tokenization.tokenizer import Tokenizer, TooManyTokensError
from glm_ray.api.tokenization.words import split_between_words, word_pattern
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from tests.support.scripted import TEMPLATE
from tests.support.vocabularies import TOKENIZER_KINDS, fresh_ids, long_runs, make_backend, odd_text, odd_tokens, wrap

KINDS = [pytest.param(kind, marks=pytest.mark.full) if kind == "smol" else kind for kind in TOKENIZER_KINDS]


@functools.cache
def prose(seed, lines):
    choose = random.Random(seed)
    words = ["".join(choose.choices("etaoinshr", k=choose.randint(1, 9))) for _ in range(500)]
    return "".join(" ".join(choose.choices(words, k=choose.randint(1, 20))) + ".\n" for _ in range(lines))


@pytest.fixture
def tokenised(monkeypatch):
    """The lengths of the texts that reach the library."""
    lengths, encode = [], tokenizers.Tokenizer.encode_batch_fast

    def record(backend, texts, **options):
        lengths.extend(map(len, texts))
        return encode(backend, texts, **options)

    monkeypatch.setattr(tokenizers.Tokenizer, "encode_batch_fast", record)
    return lengths


@pytest.fixture
def tiny_pieces(monkeypatch):
    """So that nearly every possible split is made."""
    monkeypatch.setattr(splitter, "_MIN_PIECE_CHARACTERS", 1)
    monkeypatch.setattr(splitter, "_SEARCH_CHARACTERS", 4)
    monkeypatch.setattr(splitter, "_MAX_PIECE_CHARACTERS", 8)
    monkeypatch.setattr(long_words, "_WINDOW_BYTES", 16)


@pytest.mark.parametrize("num_rounds", [8, pytest.param(60, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", KINDS)
def test_an_edited_text_has_the_ids_of_a_fresh_run(kind, num_rounds, tiny_pieces):
    choose = random.Random(kind)
    for round_index in range(num_rounds // 8 if kind == "smol" else num_rounds):
        backend = make_backend(kind, odd_tokens(choose) if round_index % 4 else None)
        tokenizer, text = Tokenizer(backend), ""
        for _ in range(400 if kind == "smol" else 25):
            start = choose.randint(0, len(text))
            text = (text[:start] + odd_text(choose, 40) + text[start + choose.randint(0, 60) :])[-400:]
            assert tokenizer.encode(text, False) == fresh_ids(backend, text), (text, backend.get_added_tokens_decoder())


def test_a_single_word_token_still_sees_the_letter_after_it(tiny_pieces):
    added = [tokenizers.AddedToken("Hellx", single_word=True, normalized=False), tokenizers.AddedToken("abc")]
    backend = make_backend(added=added)
    assert Tokenizer(backend).encode("Hellxabc", False) == fresh_ids(backend, "Hellxabc")


@pytest.mark.parametrize("num_texts", [25, pytest.param(100, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", KINDS)
def test_long_words_have_the_ids_of_a_fresh_run_and_are_refused_only_past_the_limit(
    kind, num_texts, tiny_pieces, monkeypatch
):
    monkeypatch.setattr("glm_ray.api.tokenization.tokenizer._CHARACTERS_PER_CALL", 200)
    monkeypatch.setattr("glm_ray.api.tokenization.tokenizer._HUGE_TEXT_CHARACTERS", 0)
    choose, backend = random.Random(kind), make_backend(kind)
    tokenizer = Tokenizer(backend)
    for _ in range(num_texts):
        expected = fresh_ids(backend, text := long_runs(choose, 6))
        with pytest.raises(TooManyTokensError) as refusal:
            tokenizer.encode(text, False, len(expected) - choose.choice([1, 1 + len(expected) // 2]))
        assert refusal.value.at_least <= len(expected)
        assert tokenizer.encode(text, False, len(expected)) == expected, text


def test_a_huge_text_of_rare_characters_is_refused_by_its_bytes_alone(monkeypatch):
    tokenizer = Tokenizer(make_backend())
    monkeypatch.setattr(tokenizer, "_splitter", None)
    with pytest.raises(TooManyTokensError):
        tokenizer.encode("\u9f98" * 2**22, False, 2**21)


@pytest.mark.parametrize("kind", ["glm", "gpt2", "digits"])
def test_words_are_cut_where_the_library_cuts_them(kind):
    """Ids show a wrong cut only if the vocabulary has a token across it."""
    choose, backend = random.Random(kind), make_backend(kind)

    def words(text):
        return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    for _ in range(2000):
        text, max_characters = odd_text(choose, 20, has_breaks=False), choose.randint(1, 12)
        pieces = list(split_between_words(text, word_pattern(backend), max_characters))
        assert [word for piece in pieces for word in words(piece)] == words(text), text
        assert all(len(piece) <= max_characters or len(words(piece)) == 1 for piece in pieces), text


FLOODS = {
    "Chinese": lambda choose: "".join(map(chr, choose.choices(range(0x4E00, 0x9FA5), k=1009))),
    "emoji": lambda choose: "".join(map(chr, choose.choices(range(0x1F600, 0x1F640), k=1009))),
    "letters": lambda choose: "".join(choose.choices("etaoinshr", k=1009)),
    "digits": lambda choose: "".join(choose.choices("0123456789", k=1009)),
    "one letter": lambda _: "a",
    "spaces": lambda _: " ",
    "markers": lambda _: "<|user|>",
    "escaped markers": lambda _: f"<|user{TOKEN_BREAK}|>",
}


@pytest.mark.parametrize("kind", ["glm", "prefix space"])
@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_is_refused_after_a_little_of_it(kind, flood, tokenised):
    unit = FLOODS[flood](random.Random(0))
    with pytest.raises(TooManyTokensError):
        Tokenizer(make_backend(kind)).encode(unit * (2**22 // len(unit)), False, 10_000)
    assert sum(tokenised) <= 2**17


def test_a_huge_text_of_too_many_words_is_not_tokenised_at_all(tokenised):
    tokenizer, text = Tokenizer(make_backend()), "<arg_key>one two" * 2**18
    with pytest.raises(TooManyTokensError):
        tokenizer.encode(text, False, 2**17)
    assert not tokenised
    markers = "<arg_key>" * 2**18  # each looks like two words
    assert len(tokenizer.encode(markers, False, 2**18)) == 2**18


def test_a_long_word_within_the_limit_reaches_the_library_in_windows(tokenised):
    backend, text = make_backend(), f"<|user|>{'=' * 70_000}\n{' ' * 70_001}\n {'你' * 30_000}"
    assert Tokenizer(backend).encode(text, False) == fresh_ids(backend, text)
    assert max(tokenised) <= 2**14


@pytest.mark.parametrize("template", ["[gMASK] <sop> $A", "<sop> $A <|user|>", "$A"])
def test_special_tokens_go_around_the_whole_text_and_count(template, tiny_pieces):
    wrap(backend := make_backend(), template)
    tokenizer, text = Tokenizer(backend), "one two<|user|>three"
    for add_special_tokens in (True, False, True):
        for sample in (text, ""):
            expected = backend.encode(sample, add_special_tokens=add_special_tokens).ids
            assert tokenizer.encode(sample, add_special_tokens, len(expected)) == expected
    expected = backend.encode(text).ids
    assert tokenizer.encode(text.replace(" ", f"{TOKEN_BREAK} "), True) == expected
    with pytest.raises(TooManyTokensError):
        tokenizer.encode(text, True, len(expected) - 1)


def test_a_post_processor_that_repeats_the_text_is_refused(tmp_path):
    wrap(backend := make_backend(), "$A <sop> $A")
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(DeploymentError, match="post_processor"):
        Tokenizer.read(tmp_path)


@pytest.mark.parametrize("between", ["<|user|>", ""], ids=["chat", "plain"])
@pytest.mark.parametrize("edit", ["grows", "loses its middle", "has a new beginning", "shares only its beginning"])
def test_only_the_text_near_an_edit_is_tokenised(between, edit, tokenised):
    tokenizer, new = Tokenizer(make_backend()), prose("new", 60)
    said = [between + prose(seed, 40) for seed in range(60)]
    tokenizer.encode("".join(said), False)
    assert sum(tokenised) > 120_000
    tokenised.clear()
    text = "".join(
        {
            "grows": [*said, new],
            "loses its middle": [*said[:10], new, *said[30:]],
            "has a new beginning": [new, *said[1:]],
            "shares only its beginning": [*said[:20], new],
        }[edit]
    )
    assert tokenizer.encode(text, False) == fresh_ids(tokenizer.backend, text)
    assert len(new) <= sum(tokenised) < (10_000 if between else 40_000)


@pytest.mark.parametrize("request_type", turns.ROUTES)
def test_an_agents_turn_tokenises_only_its_new_step(request_type, tmp_path, tokenised):
    make_backend().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    model, characters = turns.read_model(tmp_path), []
    for history in turns.histories(steps=30, turns=3):
        tokenised.clear()
        turns.submit(request_type, json.dumps(turns.ROUTES[request_type](history)).encode(), model, b"key")
        characters.append(sum(tokenised))
    assert characters[0] > 140_000 and all(3700 < count < 8000 for count in characters[1:])


ROUTES = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/messages/count_tokens": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/tokenize": lambda text: {"prompt": text},
}


@pytest.mark.parametrize("path", ROUTES)
def test_each_key_and_salt_has_its_own_reuse(agent, monkeypatch, path, tokenised):
    monkeypatch.setenv(KEYS_VARIABLE, "alice,bob")
    http = TestClient(create_app(agent.model, agent.client, None, ApiKeys(Settings(model="m"))))

    def is_tokenised(key, salt):
        tokenised.clear()
        body = ROUTES[path](prose(0, 20)) | {"cache_salt": salt}
        assert http.post(path, json=body, headers={"x-api-key": key}).status_code == 200
        return sum(tokenised) > 0

    clients = [("alice", None), ("bob", None), ("alice", "team"), ("bob", "team")]
    assert [is_tokenised(*client) for client in clients * 2] == [True] * 4 + [False] * 4


@pytest.mark.parametrize("length", [1, 300, 20_000])
@pytest.mark.parametrize("letter", ["a", "😀"])
def test_the_cache_holds_no_more_memory_than_it_may(length, letter):
    max_bytes, peak_bytes = 2**20, 0
    tracemalloc.start()
    cache = TokenCache(max_bytes)
    for number in range(3 * max_bytes // (length + 400)):
        cache.keep(number.to_bytes(32), {f"{number}{letter * length}": (7,) * (length // 4)})
        peak_bytes = max(peak_bytes, tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max_bytes / 2 < peak_bytes <= max_bytes


def test_real_entries_take_no_more_memory_than_is_counted():
    tokenizer, texts = Tokenizer(make_backend()), [prose(seed, 200) for seed in range(60)]
    tokenizer._cache = TokenCache(2**20)
    tracemalloc.start()
    for text in texts:
        tokenizer.encode(text, False)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**19 < held_bytes <= 2**20


def test_the_cache_keeps_what_is_in_use_through_a_flood():
    cache, token_ids = TokenCache(2**16), (1,)
    cache.keep(b"", {"used": token_ids, "idle": token_ids})
    for flood in range(10):
        cache.keep(b"other", {f"{flood} {number}": token_ids for number in range(1000)})
        assert cache.find(b"", ["used"])
    assert not cache.find(b"", ["idle"])


def test_threads_share_a_cache_that_is_always_full(tiny_pieces):
    tokenizer, choose = Tokenizer(make_backend()), random.Random(0)
    tokenizer._cache = TokenCache(2**15)
    texts = [odd_text(choose, 200) for _ in range(20)] * 20
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda text: tokenizer.encode(text, False), texts))
    assert found == [fresh_ids(tokenizer.backend, text) for text in texts]


def test_a_huge_prompt_is_refused_without_being_tokenised(api, tokenised):
    response = api.http.post("/v1/completions", json={"prompt": prose(0, 40_000)})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(tokenised) < 100_000
