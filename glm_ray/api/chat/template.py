"""The checkpoint's own chat template, in a sandbox that offers what transformers offers it."""

import json
import os
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self, get_args

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser

from glm_ray.api.chat.sandbox import Sandbox
from glm_ray.api.tokenization.splitter import TOKEN_BREAK
from glm_ray.config.api_settings import Effort
from glm_ray.config.checkpoint_files import read_json, read_text
from glm_ray.errors import DeploymentError, RequestError

_EFFORTS = [effort for effort in get_args(Effort) if effort != "none"]  # the lowest first

_TRIAL_MESSAGE = "Is this in the prompt"
_IMAGE_PLACEHOLDER = "<|image|>"

# For random weights that come without a tokenizer or a template.
DUMMY_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{{ message.content if message.content is string else '<|image|>' }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# TOKEN_BREAK as `ensure_ascii` writes it, unless that is the second half of a real surrogate pair.
_ESCAPED_BREAK = re.compile(r"(?<=[A-Za-z])(?<!\\ud[89ab]..)\\udfff")


class ImageFrame(NamedTuple):
    """What a template writes around an image's placeholder."""

    before: str
    after: str


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which the models were not trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return _ESCAPED_BREAK.sub(TOKEN_BREAK, text) if ensure_ascii else text


def _template_in(config: dict[str, Any]) -> str | None:
    source = config.get("chat_template")
    if isinstance(source, list):  # of named templates
        return {entry["name"]: entry["template"] for entry in source}.get("default")
    return source


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationMarks(Extension):
    """`{% generation %}` tells a trainer which tokens are the model's own, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  # Jinja declares this attribute.

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str] | None = None) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationMarks]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, helpers | (special_tokens or {}))
        except jinja2.TemplateSyntaxError as error:
            raise DeploymentError(f"The chat template is broken at line {error.lineno}: {error}") from None

    @classmethod
    def read(cls, folder: Path, replacement: str | None = None) -> Self | None:
        """None for a checkpoint that has no template. `replacement` is the setting `chat_template`."""
        config = read_json(folder / "tokenizer_config.json", required=False)
        special_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        if replacement:
            return cls._from_file(Path(os.path.expanduser(replacement)), special_tokens)
        path = folder / "chat_template.jinja"
        source = read_text(path) if path.exists() else _template_in(config)
        return cls(source, special_tokens) if source else None

    @classmethod
    def _from_file(cls, path: Path, special_tokens: dict[str, str]) -> Self:
        """It is tried once, so that a wrong file stops the start and not every request."""
        try:
            source = _template_in(read_json(path)) if path.suffix.lower() == ".json" else read_text(path)
            template = cls(source or "", special_tokens)
            prompt = template.render([{"role": "user", "content": _TRIAL_MESSAGE}], True, {"tools": None})
        except (DeploymentError, RequestError) as error:
            raise DeploymentError(f"chat_template: {error}") from None
        if _TRIAL_MESSAGE not in prompt:
            raise DeploymentError(f"chat_template: {path} leaves a user's message out. It should be a Jinja template.")
        return template

    def with_known_effort(self, options: dict[str, Any]) -> dict[str, Any]:
        """GLM's templates take an effort that they don't know as the highest, so they get the nearest that they do.

        One that can't turn thinking off gets its lowest instead.
        """
        effort = options.get("reasoning_effort")
        if effort == "none":
            options = {key: value for key, value in options.items() if key != "reasoning_effort"}
            options["enable_thinking"] = False
            effort = None
        if effort is None and options.get("enable_thinking") is False and self._always_thinks:
            effort = _EFFORTS[0]
        if effort not in _EFFORTS or not self._known_efforts:
            return options
        wanted_level = _EFFORTS.index(effort)
        highest_first = reversed(self._known_efforts)  # Of two that are equally near, the higher wins.
        nearest = min(highest_first, key=lambda known: abs(_EFFORTS.index(known) - wanted_level))
        return options | {"reasoning_effort": nearest}

    @cached_property
    def _known_efforts(self) -> list[str]:
        """The efforts that the template writes into the prompt when it is given them."""
        prompts = {effort: self._probe(reasoning_effort=effort).lower() for effort in _EFFORTS}
        return [effort for effort, prompt in prompts.items() if effort in re.findall(r"\w+", prompt)]

    @cached_property
    def _always_thinks(self) -> bool:
        return self._probe(enable_thinking=False) == self._probe(enable_thinking=True)

    @cached_property
    def needs_result_ids(self) -> bool:
        """False if results that are in their calls' order give the same prompt without their `tool_call_id`."""
        calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": {}}} for name in "ab"]
        turns: list[dict[str, Any]] = [{"role": "user", "content": "."}]
        turns += [{"role": "assistant", "content": "", "tool_calls": calls}]
        results = [{"role": "tool", "content": name} for name in "ab"]
        with_ids = [result | {"tool_call_id": result["content"]} for result in results]
        with suppress(RequestError):
            return self.render([*turns, *results], True, {}) != self.render([*turns, *with_ids], True, {})
        return True

    @cached_property
    def image_frame(self) -> ImageFrame | None:
        """None unless it writes one placeholder for an image, where a message's text would stand."""
        head, text, tail = self._probe(_TRIAL_MESSAGE).partition(_TRIAL_MESSAGE)
        prompt = self._probe([{"type": "image"}])
        if not (text and prompt.startswith(head) and prompt.endswith(tail)):
            return None
        around = prompt.removeprefix(head).removesuffix(tail).split(_IMAGE_PLACEHOLDER)
        return ImageFrame(*around) if len(around) == 2 else None

    def _probe(self, content: Any = ".", **options: Any) -> str:
        """The prompt for a short conversation, or "" if the template rejects these options."""
        with suppress(RequestError):
            return self.render([{"role": "user", "content": content}], True, options)
        return ""

    def render(self, messages: list[dict[str, Any]], add_generation_prompt: bool, extra: dict[str, Any]) -> str:
        context = self._template.new_context(
            extra | {"messages": messages, "add_generation_prompt": add_generation_prompt}
        )
        try:
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # A template is a program, and the request is its input.
            raise RequestError(f"The chat template rejected the request: {error}", param="messages") from None
        finally:
            context.vars.clear()  # Its macros refer back to it, and that cycle would keep the messages.
