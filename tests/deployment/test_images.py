"""Images through HTTP, against transformers with its own processor."""

import base64
import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from glm_ray.admission import ledger
from glm_ray.config.parallel import FastPaths
from tests.support.checkpoints import random_pixels
from tests.support.client import wait_until
from tests.support.comparison import PAGE, cached_tokens
from tests.support.deployment import Deployment, small
from tests.support.families import MEDIA_IDS, full_unless

# Height and width: enlarged, whole tokens, padded, exactly the limit of 64 tokens, and beyond it.
SIZES = [(9, 14), (84, 56), (75, 131), (224, 224), (500, 333)]
IMAGE_ID = MEDIA_IDS["image_token_id"]


@pytest.fixture
def model(checkpoint):
    return checkpoint(None, "glm5_next", tower=True, drafts=True)


def picture(size, seed=0):
    return Image.fromarray(random_pixels(*size, seed).numpy())


def as_part(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    item.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def expected_prompt(model, items):
    """From the checkpoint's template, and the number of patches that transformers makes of each image."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model.folder)
    messages = [{"role": "user", "content": [as_part(item) for item in items]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    counts = (model.image_processor([image])["image_grid_thw"][0].prod() // 4 for image in images_in(items))
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    return [token_id for token_id in token_ids for _ in range(next(counts) if token_id == IMAGE_ID else 1)]


def images_in(items):
    return [item for item in items if not isinstance(item, str)]


def ask(server, items, max_tokens=4):
    body = {"messages": [{"role": "user", "content": [as_part(item) for item in items]}], "max_tokens": max_tokens}
    body |= {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    body |= {"logit_bias": {IMAGE_ID: -100}}  # the oracle would take one in the output for another image's
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def logprobs_of(reply):
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


def check(model, items, reply):
    prompt = expected_prompt(model, items)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    model.assert_greedy(prompt, reply["choices"][0]["token_ids"], logprobs_of(reply), images_in(items))
    return prompt


def ask_together(server, prompts, max_tokens=4):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda items: ask(server, items, max_tokens), prompts))


@pytest.mark.parametrize(
    ("mode", "ranks", "more"),
    [
        ("colocated", 1, {"speculative_tokens": 2, "adaptive_speculation": False}),
        ("disaggregated", 1, {}),
        full_unless(False, "colocated", 4, {}),
        full_unless(False, "colocated", 1, {}),
        full_unless(False, "disaggregated", 4, {}),
        full_unless(False, "disaggregated", 2, {"context_parallel_size": 2, "speculative_method": "auto"}),
        full_unless(False, "colocated", 8, {}),
        full_unless(False, "colocated", 2, {"pipeline_parallel_size": 2, "speculative_tokens": 2}),
        full_unless(False, "disaggregated", 1, {"prefill": {"pipeline_parallel_size": 2}}),
    ],
    ids=str,
)
def test_every_size_equals_transformers_cold_and_cached(model, tmp_path, mode, ranks, more):
    prompts = [[f"{index}: look", picture(size), "What is it?"] for index, size in enumerate(SIZES)]
    prompts.append(["Three", picture(SIZES[2], 1), picture(SIZES[3], 2), "and", picture(SIZES[1], 3), "?"])
    with Deployment(tmp_path, small(model, mode=mode, tensor_parallel_size=ranks, **more)) as server:
        for is_warm in (False, True):
            for items, reply in zip(prompts, ask_together(server, prompts), strict=True):
                prompt = check(model, items, reply)
                assert cached_tokens(reply) == ((len(prompt) - 1) // PAGE * PAGE if is_warm else 0)
        server.wait_idle()


def test_another_image_of_the_same_size_gives_another_reply_and_no_hit_past_its_start(model, tmp_path):
    text = "The same words come first, and fill more than two pages."
    one, other, third = ([text, picture(SIZES[3], seed), "What is it?"] for seed in range(3))
    with Deployment(tmp_path, small(model)) as server:
        first, second = ask(server, one), ask(server, other)
        start = check(model, other, second).index(IMAGE_ID)
        assert abs(logprobs_of(first)[0] - logprobs_of(second)[0]) > 0.01
        assert cached_tokens(second) <= start
        assert cached_tokens(ask(server, third)) == start // PAGE * PAGE  # by now the state there has been saved


def test_later_turns_encode_only_their_new_screenshot_also_after_a_stay_on_the_host(model, tmp_path):
    args = small(model, max_total_tokens=20 * PAGE, max_state_checkpoints=4, host_cache_gib=0.05)
    with Deployment(tmp_path, args) as server:
        items = []
        for turn in range(4):
            items += ["Next", picture(SIZES[3], turn)]  # so that the next turn's hit ends inside it
            reply = ask(server, items)
            check(model, items, reply)
            assert cached_tokens(reply) >= 60 * turn
            ask(server, [picture(SIZES[3], 10 + turn), f"{turn}" * 14 * PAGE], 1)  # it takes nearly every page
            ask(server, [picture(SIZES[3], 20 + turn), "." * PAGE], 1)  # and these two, the screenshot's rows
        server.wait_idle()
        assert server.counter("encoded_images") == 3 * 4 and server.replicas("prefill")[0]["host_hit_tokens"] > 128


@pytest.mark.parametrize(
    ("mode", "host_gib"),
    [("disaggregated", 0), full_unless(False, "disaggregated", 0.05), full_unless(False, "colocated", 0)],
)
def test_preempted_requests_go_on_as_they_would_have(model, tmp_path, monkeypatch, mode, host_gib):
    monkeypatch.setattr(ledger, "RESERVED_OUTPUT_TOKENS", 1)
    prompts = [[picture(SIZES[2], seed), "?"] for seed in range(3)]
    with Deployment(tmp_path, small(model, mode=mode, max_total_tokens=7 * PAGE, host_cache_gib=host_gib)) as server:
        for items, reply in zip(prompts, ask_together(server, prompts, max_tokens=60), strict=True):
            check(model, items, reply)
        server.wait_idle()
        replays, preemptions = server.counter("replays"), server.counter("preemptions")
        assert replays > 0 if mode == "disaggregated" and not host_gib else replays < preemptions


def test_a_request_is_replayed_with_its_image_when_its_replica_dies(model, tmp_path):
    items = ["Look", picture(SIZES[2]), "?"]
    with Deployment(tmp_path, small(model, mode="colocated"), child_processes=True) as server:
        (hold := server.faults / "hold-decode-0").write_text(str(len(expected_prompt(model, items)) + 3))
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(ask, server, items, 8)
            wait_until(lambda: "first_token_seconds_count 1" in server.http.get("/metrics").text, "a first token")
            os.kill(server.replicas()[0]["shard_pids"][0], signal.SIGKILL)
            hold.unlink()
            check(model, items, reply.result())
        assert server.counter("replays") == 1


def test_an_overlapped_pass_takes_images(model, tmp_path, monkeypatch):
    monkeypatch.setattr(FastPaths, "wanted", lambda *_: FastPaths(overlap_all_reduce=True))
    (faults := tmp_path / "faults").mkdir()
    (faults / "overlap-from").write_text("24")
    items = ["Look", picture(SIZES[3]), "?"]
    args = small(model, mode="colocated", tensor_parallel_size=2)
    with Deployment(tmp_path, args) as server:
        (faults / "overlapped").unlink(missing_ok=True)
        check(model, items, ask(server, items))
        assert (faults / "overlapped").exists()
