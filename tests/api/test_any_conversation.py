"""Random conversations, made from the SDKs' own request types, so a new kind of item is tried as soon as it exists."""

import dataclasses
import functools
import json
import random
import re
import types
import typing
from collections import Counter
from typing import NotRequired, Required

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from typing_extensions import get_type_hints, is_typeddict

from glm_ray.api.chat.tags import TAGS
from glm_ray.api.chat.template import ChatTemplate
from tests.api.helpers import CHAT, HELLO, MESSAGES, RESPONSES, ScriptedApi, history, shown
from tests.support.checkpoints import SPECIAL
from tests.support.scripted import TEMPLATES

REQUESTS = {CHAT: CompletionCreateParamsBase, MESSAGES: MessageCreateParamsBase, RESPONSES: ResponseCreateParamsBase}
ODD = [*TAGS, *SPECIAL, "<think>a</think>", "{{ 7 * 7 }}", "\n\n", '"\\', "\0", "é😀", "cut \ud83d", "None", "%s"]
TEXT_KEYS = {"text", "content", "thinking", "refusal", "output", "stdout", "stderr", "logs", "snippet", "code", "diff"}
TEXT_KEYS |= {"arguments", "input"}
# They say where a text came from, repeat it, or are settings and no part of what was said.
UNSHOWN_KEYS = {"citations", "annotations", "logprobs", "summary", "tools", "tool", "tool_changes", "trigger"}
UNSHOWN_KEYS |= {"format", "clear_at", "function_call"}
KEY_ORDER = ["content", "refusal", "tool_calls"]  # in which a chat message is read

hints = functools.cache(functools.partial(get_type_hints, include_extras=True))


class Maker:
    """Makes a value of any type. `texts` has those that the model must see, in order, each with its speaker."""

    def __init__(self, seed, odd):
        self.random, self.odd, self.texts, self.kinds = random.Random(seed), odd, [], Counter()

    def make(self, hint, key=None, speaker=None, is_shown=True):
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin in (Required, NotRequired, typing.Annotated):
            return self.make(arguments[0], key, speaker, is_shown)
        if origin in (typing.Union, types.UnionType):
            return self.make(self.random.choice(arguments), key, speaker, is_shown)
        if origin is typing.Literal:
            return self.random.choice(arguments)
        if is_typeddict(hint):
            return self.record(hint, speaker, is_shown)
        if origin is dict or hint is object:
            return {"key": self.make(str, key, speaker, is_shown)}
        if origin and arguments[0] is not bytes and arguments[0] is not str:
            return [self.make(arguments[0], key, speaker, is_shown) for _ in range(self.random.randrange(4))]
        if hint is str:
            return self.text(speaker, is_shown and key in TEXT_KEYS)
        return {bool: self.random.random() < 0.5, int: 1, float: 0.5}.get(hint, [] if origin else None)

    def record(self, hint, speaker, is_shown):
        fields, made = hints(hint), {}
        for key in ("role", "type"):
            made |= {key: self.make(fields[key])} if key in fields else {}
        kind = str(made.get("type"))
        self.kinds[kind] += 1
        if made.get("role") in ("tool", "function") or kind.endswith(("tool_result", "_output")):
            speaker = "tool"
        speaker = speaker or made.get(
            "role", "assistant" if kind.endswith(("call", "program", "reasoning")) else "user"
        )
        for key in sorted(
            fields.keys() - made.keys(), key=lambda key: (key in KEY_ORDER and KEY_ORDER.index(key), key)
        ):
            if key != "clear_at" and (typing.get_origin(fields[key]) is Required or self.random.random() < 0.6):
                own_key = "text" if (kind, key) == ("text", "data") else key
                is_outcome = kind.endswith("_call") and key in ("output", "outputs", "results", "error")
                own_speaker = "outcome" if is_outcome else speaker
                made[key] = self.make(fields[key], own_key, own_speaker, is_shown and key not in UNSHOWN_KEYS)
        return made

    def text(self, speaker, is_shown):
        name, odd = f"t{self.random.getrandbits(32)}", self.random.choice(ODD)
        if not is_shown:
            return name
        self.texts.append((speaker, text := f"{name}{odd if self.odd else ''}z"))
        return text


def conversation(route, seed, odd):
    """Something was said after it, so all of it is in the past. A reference needs a server that stores items."""
    maker, key, items = Maker(seed, odd), "input" if route == RESPONSES else "messages", []
    [item_type] = typing.get_args(
        next(option for option in flat(hints(REQUESTS[route])[key]) if typing.get_origin(option))
    )
    choices = [option for option in flat(item_type) if option.__name__ != "ItemReference"]
    while len(items) < 6:
        items.append(maker.make(maker.random.choice(choices)))
    return {key: [*items, HELLO], "chat_template_kwargs": {"clear_thinking": False}}, maker


def flat(hint):
    if typing.get_origin(hint) in (Required, typing.Union, types.UnionType):
        return [option for argument in typing.get_args(hint) for option in flat(argument)]
    return [hint]


def places(prompt, text):
    """As it is, or as a JSON string within an argument."""
    text = text.replace("\ud83d", "\ufffd")
    forms = {text, json.dumps(text, ensure_ascii=False)[1:-1]}
    return [prompt.index(form) for form in forms for _ in range(prompt.count(form))]


@pytest.mark.parametrize("num_seeds", [30, pytest.param(200, marks=pytest.mark.full)])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("route", REQUESTS)
def test_every_text_is_in_the_prompt_once_as_text_and_in_order(scripted_folder, route, template, num_seeds):
    agent, kinds, count = ScriptedApi(scripted_folder, 10**6), Counter(), 0
    agent.serve(dataclasses.replace(agent.model, template=ChatTemplate(TEMPLATES[template])))
    agent.pace_s, markup_ids = 0, {*agent.model.tokenizer.special_ids, *agent.model.tokenizer.tag_ids.values()}
    for seed in range(num_seeds):
        markups = []
        for odd in (False, True):
            body, maker = conversation(route, seed, odd)
            prompt = shown(agent, route, body)
            markups.append([token_id for token_id in agent.last_request.prompt if token_id in markup_ids])
        assert markups[0] == markups[1], seed
        found = [(speaker, text, places(prompt, text)) for speaker, text in maker.texts]
        if template == "GLM-4.5":  # it drops all reasoning from before the last user turn
            found = [entry for entry in found if entry[2] or not is_reasoning(entry[1], body)]
        assert [text for _, text, at in found if len(at) != 1] == [], seed
        # Results are gathered behind their calls, and so may pass what a user said between them.
        for passing in ({"tool", "outcome"}, {"user", "system", "developer", "outcome"}):
            order = [at for speaker, _, at in found if speaker not in passing]
            assert order == sorted(order), seed
        kinds, count = kinds + maker.kinds, count + len(found)
    assert count > 2 * num_seeds and len(kinds) > {CHAT: 7, MESSAGES: 40, RESPONSES: 60}[route]


@pytest.mark.parametrize("num_seeds", [15, pytest.param(50, marks=pytest.mark.full)])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("route", REQUESTS)
def test_every_result_stands_where_its_call_does(scripted_folder, route, template, num_seeds):
    """Results come in any order. In some turns one has lost its id, or never comes."""
    agent, key = ScriptedApi(scripted_folder, 10**6), "input" if route == RESPONSES else "messages"
    agent.serve(dataclasses.replace(agent.model, template=ChatTemplate(TEMPLATES[template])))
    for seed in range(num_seeds):
        chance, items, expected = random.Random(seed), [], []
        for turn in range(3):
            ids = [f"c{chance.choice([0, turn])}-{place}" for place in range(chance.randint(1, 5))]
            results = [(call_id, f"result {turn} {call_id}") for call_id in ids]
            place, mishap = chance.randrange(len(ids)), chance.choice([None, "", "unknown", "absent"])
            expected += [text for _, text in results]
            if mishap == "absent" and place < len(ids) - 1:
                expected[place - len(ids)] = "[This call has no result.]"
                del results[place]
            elif mishap is not None:
                results[place] = mishap, results[place][1]
            chance.shuffle(results)
            items += history(route, [(call_id, {}) for call_id in ids], results)[key]
        assert re.findall(r"<tool_response>\s*(.*?)\s*</", shown(agent, route, {key: items})) == expected, seed


def is_reasoning(text, value):
    if isinstance(value, dict) and value.get("type") in ("thinking", "reasoning_text"):
        return text in value.values()
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(is_reasoning(text, child) for child in children)


def damaged(value, chance):
    if chance.random() < 0.06:
        return chance.choice([None, 7, True, "", "text", [], {}, [[]], [None], {"type": []}, {"type": "text"}])
    if isinstance(value, dict):
        return {key: damaged(item, chance) for key, item in value.items() if chance.random() > 0.04}
    return [damaged(item, chance) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("route", REQUESTS)
@pytest.mark.usefixtures("compiler_in_process")
@pytest.mark.parametrize("num_seeds", [80, pytest.param(400, marks=pytest.mark.full)])
def test_no_request_gets_a_500(scripted_folder, route, num_seeds):
    agent, statuses = ScriptedApi(scripted_folder, 10**6), Counter()
    agent.script, agent.pace_s = agent.model.config.eos_token_ids[:1], 0
    fields = {key: hint for key, hint in hints(REQUESTS[route]).items() if key not in ("messages", "input")}
    for seed in range(num_seeds):
        body, maker = conversation(route, seed, odd=True)
        body |= {key: maker.make(fields[key]) for key in maker.random.sample(sorted(fields), 2)}
        statuses[agent.http.post(route, content=json.dumps(damaged(body, maker.random))).status_code] += 1
    assert statuses.keys() <= {200, 400, 404} and min(statuses[200], statuses[400]) > num_seeds / 20
