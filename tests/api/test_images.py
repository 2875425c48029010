"""Images in the three chat protocols: what the prompt holds, and what is refused."""

import base64
import hashlib
from dataclasses import replace

import numpy as np
import pytest

from glm_ray.api.chat.template import DUMMY_TEMPLATE, ChatTemplate
from glm_ray.api.images import prompt
from glm_ray.api.limits import MAX_IMAGE_BYTES
from glm_ray.ipc.admission import Capacity, Reserve
from glm_ray.ipc.requests import Submit
from tests.api.helpers import CHAT, HELLO, MESSAGES, RESPONSES, history, shown
from tests.support.images import IMAGE_TEMPLATE, data_url, image_part, image_processor, picture, processed, saved
from tests.support.scripted import TEMPLATE, TEMPLATES

ROUTES = [CHAT, MESSAGES, RESPONSES]
WIDE, TALL, SQUARE = (saved(picture(*size)) for size in [(84, 56), (56, 112), (56, 56)])  # of 6, 8 and 4 tokens
BROKEN = WIDE[:-100]
ANSWER = {"role": "assistant", "content": "So?"}
NOTE = "[An image was here, which you can't perceive"
SEEING_TEMPLATES = {"scripted": IMAGE_TEMPLATE} | {
    name: text for name, text in TEMPLATES.items() if "<|image|>" in text
}


def part(route, file):
    if route == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
        return {"type": "image", "source": source}
    return image_part(file) if route == CHAT else {"type": "input_image", "image_url": data_url(file)}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def body(route, *items):
    return {"input" if route == RESPONSES else "messages": list(items)}


def run(num_tokens):
    return f"<|begin_of_image|>{'<|image|>' * num_tokens}<|end_of_image|>"


def assert_images(seer, *files):
    """The last request names these, and each stands on a whole run of placeholders."""
    request = seer.last_request
    assert [image.digest for image in request.images] == [hashlib.sha256(file).digest() for file in files]
    for image in request.images:
        assert seer.decode(request.prompt[image.start - 1 : image.stop + 1]) == run(image.num_tokens)


def refusal(seer, route, request):
    seer.sent.clear()
    response = seer.http.post(route, json=request)
    assert response.status_code == 400 and not any(isinstance(message, Reserve) for message in seer.sent)
    return response.json()["error"]["message"]


def with_template(seer, source):
    seer.serve(replace(seer.model, template=ChatTemplate(source)))


@pytest.mark.parametrize("route", ROUTES)
def test_a_user_sends_several_images(seer, route):
    request = body(route, user(text("a"), part(route, WIDE), part(route, TALL), text("b"), part(route, WIDE)))
    assert f"<|user|>a{run(6)}{run(8)}b{run(6)}<|assistant|>" in shown(seer, route, request)
    assert_images(seer, WIDE, TALL, WIDE)
    assert [image[1:3] for image in seer.last_request.images] == [(2, 3), (4, 2), (2, 3)]


@pytest.mark.parametrize("route", ROUTES)
def test_the_images_of_results_follow_the_order_of_the_calls(seer, route):
    results = [("b", [text("B"), part(route, TALL)]), ("a", [part(route, WIDE)]), ("b", [part(route, SQUARE)])]
    expected = f"<tool_response>{run(6)}</tool_response><|observation|><tool_response>B{run(8)}\n{run(4)}</"
    assert expected in shown(seer, route, history(route, [("a", {}), ("b", {})], results))
    assert_images(seer, WIDE, TALL, SQUARE)


def test_a_computer_calls_screenshot(seer):
    call = {"type": "computer_call", "call_id": "a", "action": {"type": "screenshot"}}
    screenshot = {"type": "computer_screenshot", "image_url": data_url(WIDE)}
    output = {"type": "computer_call_output", "call_id": "a", "output": screenshot}
    assert f"<tool_response>{run(6)}\n</" in shown(seer, RESPONSES, {"input": [HELLO, call, output]})


ENCODED = base64.b64encode(WIDE).decode()


@pytest.mark.parametrize(
    "form",
    [
        {"type": "image_url", "image_url": data_url(WIDE)},
        {"image_url": {"url": data_url(WIDE)}, "uuid": "a"},
        {"type": "image", "image": data_url(WIDE)},
        {"type": "image", "data": ENCODED, "mimeType": "image/png"},
        {"type": "image", "source": {"type": "url", "url": data_url(WIDE)}},
        {"type": "file", "file": {"file_data": data_url(WIDE), "filename": "a.png"}},
        {"type": "input_file", "file_data": data_url(WIDE)},
        {"type": "document", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}},
        {"type": "document", "source": {"type": "content", "content": [part(MESSAGES, WIDE)]}},
        {"type": "resource", "resource": {"mimeType": "image/png", "blob": ENCODED}},
        {"content": [{"type": "image", "data": ENCODED, "mimeType": "image/png"}], "isError": False},
        {"inline_data": {"mime_type": "image/png", "data": ENCODED}},
        {"title": "Home", "screenshot": data_url(WIDE)},
        {"type": "page", "screenshot": data_url(WIDE)},
        image_part(base64.encodebytes(WIDE).decode()),
        image_part(f"\n  {data_url(WIDE)}\n"),
        image_part(base64.urlsafe_b64encode(WIDE).decode().rstrip("=")),
    ],
    ids=lambda form: form.get("type"),
)
def test_other_forms_of_an_image_never_become_text(seer, form):
    for request in (body(CHAT, user(form)), history(CHAT, [("a", {})], [("a", [form])])):
        assert ENCODED[:20] not in shown(seer, CHAT, request)
        assert_images(seer, WIDE)


def test_a_tools_own_data_is_no_image(seer):
    data = [{"image": "nginx:1"}, {"image_url": "a.png"}, {"mimeType": "image/png"}, {"type": ["a"]}]
    assert "nginx:1" in shown(seer, CHAT, history(CHAT, [("a", {})], [("a", data)])) and not seer.last_request.images


@pytest.mark.parametrize(
    "data",
    [
        {"src": "data:image/png;base64,iVBORw0KGgo..."},
        {"type": "page", "logo": {"mimeType": "image/png", "data": "omitted"}},
    ],
    ids=str,
)
def test_data_that_only_looks_like_an_image_is_never_refused(seer, data):
    for request in (body(CHAT, user(data)), history(CHAT, [("a", {})], [("a", [data])])):
        assert NOTE in shown(seer, CHAT, request)


@pytest.mark.parametrize("template", SEEING_TEMPLATES)
def test_the_prompt_and_the_images_are_those_of_transformers(seer, seeing_folder, template):
    with_template(seer, SEEING_TEMPLATES[template])
    pictures = [picture(*size, seed) for seed, size in enumerate([(9, 9), (300, 200), (100, 60), (100, 60), (40, 700)])]
    first, second, third, fourth, fifth = map(image_part, pictures)
    calls = [{"id": key, "type": "function", "function": {"name": "f", "arguments": {}}} for key in "ab"]
    results = [
        {"role": "tool", "tool_call_id": key, "content": [text(key), image]}
        for key, image in [("a", third), ("b", fourth)]
    ]
    messages = [
        {"role": "system", "content": [text("Look.")]},
        user(first, text(" or "), second),
        {"role": "assistant", "content": [text("Hm.")], "tool_calls": calls},
        *(results if template == "scripted" else reversed(results)),  # GLM-5.3-Flash's template sorts them.
        user(text("And? "), fifth),
    ]
    shown(seer, CHAT, {"messages": messages})
    expected = processed(seeing_folder, seer.model.vision, messages, SEEING_TEMPLATES[template])
    assert seer.last_request.prompt == expected["input_ids"][0].tolist()
    assert_images(seer, *map(saved, pictures))
    assert np.array_equal(expected["pixel_values"], image_processor(seer.model.vision)(pictures)["pixel_values"])


def test_a_template_may_reorder_repeat_and_drop_messages(seer):
    with_template(seer, IMAGE_TEMPLATE.replace("m in messages", "m in messages[-1:] + (messages[1:] | reverse | list)"))
    shown(seer, CHAT, body(CHAT, *(user(image_part(file)) for file in (SQUARE, WIDE, TALL))))
    assert_images(seer, TALL, TALL, WIDE)


@pytest.mark.parametrize("kept", ["''", "shown(m.content)[:5]"])
def test_a_template_that_loses_a_new_image_is_named(seer, kept):
    with_template(seer, IMAGE_TEMPLATE.replace("<tool_response>{{ shown(m.content)", "<tool_response>{{ " + kept))
    request = history(CHAT, [("a", {})], [("a", [text("four"), image_part(WIDE)])])
    assert "image 1 of 1 can't be used: the chat template leaves it out" in refusal(seer, CHAT, request)
    shown(seer, CHAT, body(CHAT, *request["messages"], HELLO))
    assert_images(seer)


def test_a_placeholder_that_is_no_image_stays_what_it_is(seer):
    token_id = seer.model.vision.image_token_id
    with_template(seer, "<|image|>" + IMAGE_TEMPLATE)
    assert run(1) in shown(seer, CHAT, body(CHAT, user(text(run(1)), image_part(WIDE), text("<|ima"), text("ge|>"))))
    assert seer.last_request.prompt.count(token_id) == 1 + 6
    assert_images(seer, WIDE)
    for completed in ("<|image|>", [token_id]):
        shown(seer, "/v1/completions", {"prompt": completed})
        assert (seer.last_request.prompt, seer.last_request.images) == ([token_id], [])


def test_a_client_cannot_write_a_mark(seer):
    shown(seer, CHAT, body(CHAT, user(text("\udffc0\udffd"), image_part(WIDE))))
    assert_images(seer, WIDE)


def test_random_weights_without_a_template_take_images(seer):
    with_template(seer, DUMMY_TEMPLATE)
    assert shown(seer, CHAT, body(CHAT, user(text("a"), image_part(SQUARE)))).startswith("user: a" + "<|image|>" * 4)


def test_an_answer_is_continued_after_an_image(seer):
    assert shown(seer, MESSAGES, body(MESSAGES, user(part(MESSAGES, WIDE)), ANSWER)).endswith("So?")
    assert_images(seer, WIDE)


def test_usage_and_the_counting_routes_agree(seer):
    chat, messages = (body(route, user(text("a"), part(route, TALL))) for route in (CHAT, MESSAGES))
    tokens = seer.http.post("/tokenize", json=chat).json()["tokens"]
    assert seer.http.post(CHAT, json=chat).json()["usage"]["prompt_tokens"] == len(tokens)
    assert tokens == seer.last_request.prompt and run(8) in seer.decode(tokens)
    assert run(8) in shown(seer, MESSAGES, messages)
    assert seer.http.post(f"{MESSAGES}/count_tokens", json=messages).json() == {
        "input_tokens": len(seer.last_request.prompt)
    }
    assert "image 1 of 1 can't" in refusal(seer, "/tokenize", body(CHAT, user(image_part(BROKEN))))


def test_every_choice_has_the_images_and_the_prompt_is_scored(seer):
    reply = seer.http.post(CHAT, json=body(CHAT, user(image_part(WIDE))) | {"n": 3, "prompt_logprobs": 0}).json()
    assert [len(message.request.images) for message in seer.sent if isinstance(message, Submit)] == [1, 1, 1]
    assert len(reply["prompt_logprobs"]) == len(seer.last_request.prompt)


def test_the_context_counts_images_exactly(seer):
    request = body(CHAT, user(image_part(WIDE), image_part(TALL)))
    length = len(seer.http.post("/tokenize", json=request | {"cache_salt": "other"}).json()["tokens"])
    seer.client.handle("admission", Capacity(length))
    assert f"the prompt has at least {length} tokens" in refusal(seer, CHAT, request)
    seer.client.handle("admission", Capacity(length + 1))
    shown(seer, CHAT, request)


@pytest.mark.parametrize("route", ROUTES)
def test_a_broken_image_is_refused_only_in_the_turn_that_is_to_be_answered(seer, route):
    parts = [part(route, SQUARE), part(route, BROKEN), part(route, TALL)]
    [as_result] = history(route, [("a", {})], [("a", parts)]).values()
    [results] = history(route, [("a", {})], [("a", "done")]).values()
    for items in ([user(*parts)], as_result, [*results, user(*parts[:2]), user(parts[2])]):
        assert "image 2 of 3 can't be used: it is cut short or damaged" in refusal(seer, route, body(route, *items))
        for later in ([HELLO], [ANSWER, HELLO]):
            assert f"{run(4)}{NOTE}: it is cut short or damaged.]\n" in shown(seer, route, body(route, *items, *later))
            assert_images(seer, SQUARE, TALL)


def test_a_broken_image_is_refused_though_the_answer_has_been_begun(seer):
    assert "cut short" in refusal(seer, MESSAGES, body(MESSAGES, user(part(MESSAGES, BROKEN)), ANSWER))
    [results] = history(MESSAGES, [("a", {})], [("a", [image_part("file:///none.png")])]).values()
    assert NOTE in shown(seer, MESSAGES, body(MESSAGES, *results, ANSWER))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "not valid base64"),
        ("data:image/png;base64,", "no PNG, JPEG, WebP or GIF"),
        pytest.param(data_url(bytes(MAX_IMAGE_BYTES + 1)), "larger than 20 MiB", id="bytes"),
    ],
)
def test_bad_data_is_named(seer, source, cause):
    assert cause in refusal(seer, CHAT, body(CHAT, user(image_part(source))))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ({"type": "input_image", "file_id": "f"}, "stores no files"),
        (image_part("file:///none.png"), "allowed_media"),
        (image_part("shots/none.png"), "reads no files"),
        ({"type": "image", "url": "/static/logo.png", "alt": "Logo"}, "reads no files"),
    ],
)
def test_a_file_out_of_reach_is_refused_only_from_a_user(seer, image, cause):
    assert cause in refusal(seer, RESPONSES, body(RESPONSES, user(image)))
    assert cause in shown(seer, RESPONSES, history(RESPONSES, [("a", {})], [("a", [image])]))


def test_the_oldest_images_make_way_a_batch_at_a_time(seer, monkeypatch):
    monkeypatch.setattr(prompt, "MAX_IMAGES", 4)
    monkeypatch.setattr(prompt, "IMAGES_DROPPED_AT_ONCE", 2)
    files = [saved(picture(8, 8, seed)) for seed in range(7)]
    for count, num_dropped in [(4, 0), (5, 2), (6, 2), (7, 4)]:
        request = body(CHAT, *(user(image_part(file)) for file in files[:count]))
        assert shown(seer, CHAT, request).count(NOTE) == num_dropped
        assert_images(seer, *files[num_dropped:count])
    shown(seer, CHAT, body(CHAT, user(image_part(WIDE)), user(*map(image_part, files[:4]))))
    assert_images(seer, *files[:4])
    assert "has 5 images, and the most is 4" in refusal(seer, CHAT, body(CHAT, user(*map(image_part, files[:5]))))


@pytest.mark.parametrize("kind", ["video", "video_url", "input_video"])
def test_video_is_refused(seer, kind):
    request = body(CHAT, user(image_part(WIDE), {"type": kind, "video_url": {"url": "data:video/mp4;base64,AAAA"}}))
    assert f"holds '{kind}', but this server takes only text and still images" in refusal(seer, CHAT, request)


def test_a_deployment_that_takes_no_images_says_why(seer):
    model = seer.model
    text_config = model.config.model_copy(update={"vision": None})
    without_tower = text_config.model_copy(update={"no_vision_reason": "its checkpoint has no vision tower"})
    for changed, cause in [
        (replace(model, config=text_config, vision=None), "it serves a text model"),
        (replace(model, config=without_tower, vision=None), "its checkpoint has no vision tower"),
        (replace(model, vision=None), "language_model_only is set"),
        (replace(model, template=ChatTemplate(TEMPLATE)), "its chat template writes no placeholder"),
    ]:
        seer.serve(changed)
        assert f"takes text only ({cause}" in refusal(seer, CHAT, body(CHAT, user(image_part(WIDE))))
        assert f"{NOTE}.]" in shown(seer, CHAT, history(CHAT, [("a", {})], [("a", [image_part(WIDE)])]))
