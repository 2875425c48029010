"""What an agent's turn costs the ingress, from body to submission: python -m benchmarks.turns CHECKPOINT...

It runs in this process, and needs no GPU and no weights. A checkpoint's folder gives the chat template, and the
tokenizer if it has one. Otherwise SmolLM2's vocabulary stands in, with GLM's added tokens and its way to split words.
The history is made of Python's standard library.
"""

import argparse
import json
import random
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, pre_tokenizers

from benchmarks import report
from benchmarks.tiny_model import write_config
from glm_ray.api.chat.tags import TAGS
from glm_ray.api.protocols.anthropic.messages import MessagesRequest
from glm_ray.api.protocols.openai.chat import ChatRequest
from glm_ray.api.protocols.openai.responses import ResponsesRequest
from glm_ray.api.protocols.request import ApiRequest
from glm_ray.api.served_model import ServedModel
from glm_ray.api.stream import TokenStream
from glm_ray.api.tokenization.words import GLM_WORDS
from glm_ray.config.settings import Settings

Json = dict[str, Any]
_MARKERS = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]


@dataclass(frozen=True)
class Step:
    """The model thinks, says something and calls a tool, and gets its result."""

    call_id: str
    reasoning: str
    text: str
    name: str
    arguments: Json
    result: str


@dataclass(frozen=True)
class History:
    system: str
    task: str
    tools: list[Json]
    steps: list[Step]


def histories(steps: int, turns: int) -> Iterator[History]:
    """Of 20 tools, and `steps` steps at first. Each has one more step, of about 1,000 tokens."""
    source = "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    choose = random.Random(0)

    def text(characters: int) -> str:
        start = choose.randrange(len(source) - characters)
        return source[start : start + characters]

    def tool(number: int) -> Json:
        properties = {name: {"type": "string", "description": text(80)} for name in ("path", "pattern", "mode", "note")}
        schema = {"type": "object", "properties": properties, "required": ["path"]}
        return {"name": f"tool_{number}", "description": text(800), "parameters": schema}

    def step(number: int) -> Step:
        arguments = {"path": text(40), "pattern": text(160)}
        return Step(f"call_{number}", text(400), text(100), f"tool_{number % 20}", arguments, text(3000))

    system, task, tools = text(12_000), text(1000), list(map(tool, range(20)))
    all_steps = list(map(step, range(steps + turns)))
    for count in range(steps, steps + turns + 1):
        yield History(system, task, tools, all_steps[:count])


def chat_body(history: History) -> Json:
    messages: list[Json] = [{"role": "system", "content": history.system}, {"role": "user", "content": history.task}]
    for step in history.steps:
        function = {"name": step.name, "arguments": json.dumps(step.arguments)}
        calls = [{"id": step.call_id, "type": "function", "function": function}]
        messages += [
            {"role": "assistant", "reasoning_content": step.reasoning, "content": step.text, "tool_calls": calls},
            {"role": "tool", "tool_call_id": step.call_id, "content": step.result},
        ]
    return {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in history.tools]}


def messages_body(history: History) -> Json:
    messages: list[Json] = [{"role": "user", "content": history.task}]
    for step in history.steps:
        blocks = [
            {"type": "thinking", "thinking": step.reasoning, "signature": ""},
            {"type": "text", "text": step.text},
            {"type": "tool_use", "id": step.call_id, "name": step.name, "input": step.arguments},
        ]
        result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.result}
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in history.tools
    ]
    return {"system": history.system, "messages": messages, "tools": tools, "max_tokens": 32_000}


def responses_body(history: History) -> Json:
    items: list[Json] = [{"role": "user", "content": history.task}]
    for step in history.steps:
        call = {"call_id": step.call_id, "name": step.name, "arguments": json.dumps(step.arguments)}
        items += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": step.reasoning}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step.text}]},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": step.call_id, "output": step.result},
        ]
    tools = [{"type": "function", **tool} for tool in history.tools]
    return {"instructions": history.system, "input": items, "tools": tools}


ROUTES: dict[type[ApiRequest], Callable[[History], Json]] = {
    ChatRequest: chat_body,
    MessagesRequest: messages_body,
    ResponsesRequest: responses_body,
}


def read_tokenizer(checkpoint: Path) -> Tokenizer:
    if (checkpoint / "tokenizer.json").exists():
        return Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(GLM_WORDS), "isolated"), to_bytes])
    tokenizer.add_special_tokens(_MARKERS)
    tokenizer.add_tokens(list(TAGS))
    return tokenizer


def read_model(checkpoint: Path) -> ServedModel:
    tokenizer = read_tokenizer(checkpoint)
    eos_token_id = tokenizer.token_to_id("<|user|>")
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), tokenizer.get_vocab_size(), max_position_embeddings=2**18, eos_token_id=eos_token_id)
        Path(folder, "chat_template.jinja").write_bytes((checkpoint / "chat_template.jinja").read_bytes())
        tokenizer.save(f"{folder}/tokenizer.json")
        return ServedModel.read(Settings(model="stand-in"), Path(folder))


def submit(request_type: type[ApiRequest], body: bytes, model: ServedModel, owner: bytes) -> int:
    """Does what a route does before it waits for the engine. Returns the prompt's length."""
    api_request = request_type.parse(body)
    api_request.keep_cache_for(owner)
    [request] = api_request.reply(model, model.config.max_position_embeddings).generation.choices
    stream = TokenStream(request)
    msgspec.msgpack.encode([stream.reservation, stream.attempt])
    return len(request.prompt)


def main(checkpoints: list[Path], steps: int, turns: int) -> None:
    for checkpoint in checkpoints:
        model, times_ms, lengths = read_model(checkpoint), defaultdict(list), []
        for request_type, make_body in ROUTES.items():
            name = request_type.__name__.removesuffix("Request")
            for turn, history in enumerate(histories(steps, turns)):
                body = json.dumps(make_body(history)).encode()
                owners = {"next turn": name}
                if turn > turns - 3:  # The last three are also sent under a new key, for which nothing is cached.
                    owners["first turn"] = f"{name} {turn}"
                for kind, owner in owners.items():
                    started_s = time.process_time()
                    lengths.append(submit(request_type, body, model, owner.encode()))
                    if turn > 0:  # Turn 0 only fills the cache.
                        times_ms[f"{name}, {kind}"].append(1e3 * (time.process_time() - started_s))
        report.heading(f"{checkpoint.name}, {min(lengths):,} to {max(lengths):,} tokens", "ms of a core")
        for name, samples in times_ms.items():
            report.row(name, samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=85, help="of two messages each, in the first history")
    parser.add_argument("--turns", type=int, default=11)
    main(**vars(parser.parse_args()))
