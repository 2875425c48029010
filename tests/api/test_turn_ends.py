"""A checkpoint whose `eos_token_id` lacks some of the tokens that end GLM's turns, run by a real engine."""

import pytest

from glm_ray.sampling.logits_processors import LogitsProcessors
from tests.api.helpers import ScriptedApi
from tests.support.engines import start
from tests.support.scripted import CALLING, tagged_tokenizer, write_scripted

TOKENIZER = tagged_tokenizer()
MARKERS = ["<|endoftext|>", "<|user|>", "<|observation|>", "<|assistant|>", "<|system|>"]
END_OF_TEXT, USER, *_ = map(TOKENIZER.token_to_id, MARKERS)
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 40, "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
NUMBER = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}


@pytest.fixture(scope="module", params=[END_OF_TEXT, USER, None])
def served(request, tmp_path_factory):
    """The checkpoint's EOS id, and a function from a request to the text of the engine's output."""
    folder = write_scripted(tmp_path_factory.mktemp("ends") / "model", eos_token_id=request.param)
    api = ScriptedApi(folder, 512)
    api.script = [0] * 40
    engine = start(folder, LogitsProcessors(api.model.config.vocab_size, api.model.vocabulary))

    def output(route, body):
        assert api.http.post(route, json=body).status_code == 200
        [tokens] = engine.generate([api.last_request]).values()
        return api.decode([token.token_id for token in tokens])

    return request.param, output


def favouring(marker):
    return {"logit_bias": {TOKENIZER.token_to_id(marker): 100}}


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_ends_at_the_observation_marker(served, strict):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": strict}}]
    assert served[1]("/v1/chat/completions", CHAT | {"tools": tools}) == CALLING.removeprefix("<think>")


@pytest.mark.parametrize("marker", MARKERS)
def test_a_chat_ends_at_each_marker_but_not_before_min_tokens(served, marker):
    body = CHAT | favouring(marker) | {"add_generation_prompt": False}
    assert served[1]("/v1/chat/completions", body) == marker
    assert served[1]("/v1/chat/completions", body | {"min_tokens": 3}) == "!!!" + marker


def test_a_completion_ends_only_at_the_checkpoints_own_eos_or_with_its_grammar(served):
    eos, output = served
    body = {"prompt": "x", "max_tokens": 3, "temperature": 0} | favouring("<|user|>")
    assert output("/v1/completions", body) == "<|user|>" * (1 if eos == USER else 3)
    assert output("/v1/completions", body | {"response_format": NUMBER}) == "7<|user|>"
