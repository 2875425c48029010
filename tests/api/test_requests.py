import dataclasses
import json
from importlib import metadata

import pytest
from transformers import PreTrainedTokenizerFast

from glm_ray.api.chat.template import ChatTemplate
from glm_ray.api.protocols.openai.completions import CompletionRequest
from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError, RequestError
from glm_ray.ipc.admission import Capacity, Reserve
from glm_ray.ipc.requests import Sampling
from tests.api.helpers import HELLO
from tests.support.checkpoints import byte_tokenizer
from tests.support.families import CONFIGS


def assert_refused(response, status, *causes):
    assert response.status_code == status
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert all(cause in error["message"] for cause in causes), error


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("temperature", value) for value in (-1, "hot", float("nan"), float("inf"), [1])],
        *[("top_p", -1), ("top_p", 1.5), ("top_k", -2), ("top_k", 10**30), ("min_p", 2), ("seed", 2**64)],
        *[("max_tokens", value) for value in (0, -1, 1.5)],
        *[
            ("prompt", value)
            for value in (None, "", [], [[]], 7, [1.5], [True], ["a", ""], ["a"] * 1025, [1, "a"], {}, "x" * 100)
        ],
        *[("stop", [1]), ("stop", ["x"] * 65), ("stop_token_ids", [-1]), ("logprobs", 21)],
        *[("n", 0), ("best_of", 2), ("suffix", "a"), ("presence_penalty", 3), ("repetition_penalty", 0)],
        *[("logit_bias", bias) for bias in ({"1": 500}, {"a": 1}, {"301": 1}, {"-1": 1})],
        *[("min_tokens", 17), ("guided_regex", "("), ("response_format", {"type": "xml"}), ("tools", [{}])],
        *[("prompt_logprobs", 21), ("stream", "maybe"), ("stream_options", 1), ("model", 5)],
    ],
)
def test_a_bad_completion_field_is_named(api, field, value):
    assert_refused(api.http.post("/v1/completions", content=json.dumps({"prompt": "hi", field: value})), 400, field)
    assert len(api.sent) == 1  # nothing after the greeting


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "hi"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"top_logprobs": 2}, "logprobs: true"),
        ({"max_completion_tokens": 999, "min_tokens": 99}, "min_tokens is 99"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"tools": [{"type": "function"}]}, "tools.0: one of type function needs function"),
        ({"tools": [{"function": {"name": "a b"}}]}, "can't be a name"),
        ({"tools": [{"function": {"name": "a"}}] * 2}, "Two tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, "needs function"),
        ({"tool_choice": {"function": {"name": "f"}}}, "'f', which is not among tools"),
        ({"functions": [{"name": "f"}]}, "functions is not supported: use tools"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "both"),
        ({"continue_final_message": True, "response_format": {"type": "json_object"}}, "has begun"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}}, "response_format"),
    ],
)
def test_a_bad_chat_field_is_named(api, fields, cause):
    assert_refused(api.http.post("/v1/chat/completions", json={"messages": [HELLO]} | fields), 400, cause)


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b'{"prompt": "\\ud80"}', b"[" * 100_000])
def test_a_body_that_is_not_json(api, body):
    assert_refused(api.http.post("/v1/completions", content=body), 400, "JSON")


@pytest.mark.parametrize("token_id", [-1, 301, 10**30])
def test_a_token_outside_the_vocabulary(api, token_id):
    assert_refused(api.http.post("/v1/completions", json={"prompt": [1, token_id]}), 400, str(token_id), "0 to 300")


def test_other_mistakes_have_the_same_shape(api):
    assert_refused(api.http.post("/v1/completions", json=[1]), 400, "object")
    assert_refused(api.http.post("/v1/completions", json={"prompt": "a", "model": "gpt"}), 404, "'gpt'", "'tiny'")
    assert_refused(api.http.get("/v1/completions"), 405, "GET")
    assert_refused(api.http.get("/v2/nothing"), 404, "/v2/nothing")


def test_a_huge_prompt_is_refused(api):
    assert_refused(api.http.post("/v1/completions", json={"prompt": "a " * 10**7}), 400, "maximum context length")
    assert_refused(api.http.post("/v1/completions", json={"prompt": "a" * 2**25}), 413, "32 MiB")
    assert api.http.post("/v1/completions", json={"prompt": "<|observation|>" * 90}).status_code == 200


def test_a_model_can_be_retrieved_by_name(api):
    assert api.http.get("/v1/models/tiny").json()["max_model_len"] == 100
    assert_refused(api.http.get("/v1/models/org/other"), 404, "'org/other'")


def test_alive_is_not_ready(api):
    assert api.http.get("/ready").status_code == 200
    api.client.capacity = Capacity(None)  # as before the first replica has loaded
    assert api.http.get("/health").status_code == 200
    assert_refused(api.http.get("/ready"), 503, "not ready")
    assert_refused(api.http.post("/v1/completions", json={"prompt": "a"}), 503, "not ready")
    assert [entry["id"] for entry in api.http.get("/v1/models").json()["data"]] == ["tiny"]


@pytest.mark.parametrize("news", [Capacity(100, lacks_a_pool=True), Capacity(None, lacks_a_pool=True)], ids=repr)
def test_while_a_replica_is_replaced_a_new_request_goes_to_the_queue(api, news):
    api.client.handle("admission", news)
    assert_refused(api.http.get("/ready"), 503, "not ready")
    assert api.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).status_code == 200


def test_nulls_neutral_values_and_unknown_fields_pass(api):
    body = {"prompt": ["a"], "n": 1, "stop": None, "echo": False, "frequency_penalty": 0.0, "user": "x", "top_k": -1}
    assert api.http.post("/v1/completions", json=body).status_code == 200


def test_the_checkpoints_sampling_defaults_fill_what_the_request_leaves_out(api):
    config = api.model.config.model_copy(update={"sampling_defaults": {"top_p": 0.95, "temperature": 0.6}})
    model = dataclasses.replace(api.model, config=config)

    def sampling(**fields):
        return CompletionRequest(prompt="a", **fields).reply(model, 100).generation.choices[0].sampling

    assert sampling(temperature=0, top_k=5, min_p=0.1, seed=-1) == Sampling(0, 0.95, 5, 0.1, 2**64 - 1)
    assert sampling().seed != sampling().seed


def test_chat_goes_through_the_template_and_may_fill_the_context(api):
    api.says("<|user|>")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}, HELLO]
    api.http.post(
        "/v1/chat/completions", json={"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    )
    request = api.last_request
    assert api.model.tokenizer.backend.decode(request.prompt, skip_special_tokens=False) == (
        "[gMASK]<sop><|system|>\nab<|assistant|>\n<|user|>\nhi<|assistant|><think></think>"
    )
    assert len(request.prompt) + request.max_tokens == 100


def test_templates_render_as_in_transformers(tmp_path):
    source = """{{ eos_token }}
        {% for m in messages %}
            {% if m.role == 'system' %}{% continue %}{% endif %}
            {{ m | tojson }} {{ m | tojson(ensure_ascii=True) }}
        {% endfor %}
    """
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, "eos_token": "<sop>"}))
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": "<é & 'b'>"}]
    oracle = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), chat_template=source, eos_token="<sop>")
    assert ChatTemplate.read(tmp_path).render(messages, True, {}) == oracle.apply_chat_template(
        messages, tokenize=False
    )


@pytest.mark.parametrize("source", ["{{ raise_exception('no') }}", "{{ messages.__class__.__mro__ }}"])
def test_a_template_can_refuse_and_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match="template rejected"):
        ChatTemplate(source).render([HELLO], True, {})


def test_only_dummy_weights_get_a_stand_in_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["glm4_moe"]))
    tokenizer = ServedModel.read(Settings(model="m", load_format="dummy"), tmp_path).tokenizer
    assert tokenizer.encode("é a", add_special_tokens=True) == list("é a".encode())
    assert tokenizer.backend.decode([97, 300]) == "a 300"
    with pytest.raises(DeploymentError, match=r"tokenizer\.json"):
        ServedModel.read(Settings(model="m"), tmp_path)


def test_priority_reaches_admission(api):
    assert api.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, "priority": -3}).status_code == 200
    assert [message.priority for message in api.sent if isinstance(message, Reserve)] == [-3]


def test_the_server_names_its_release(api):
    assert api.http.get("/version").json() == {"version": metadata.version("glm-ray")}
