"""The checkpoint's own chat template, in a sandbox that offers what transformers offers it."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glm_ray.api.seams import CUT
from glm_ray.errors import DeploymentError, RequestError
from glm_ray.models.config_files import read_json

STAND_IN = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_ESCAPED_CUT = re.compile(r"(?<=[A-Za-z])(?<!\\ud[89ab]..)\\udfff")  # and not the end of a real pair


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which the models were not trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return _ESCAPED_CUT.sub(CUT, text) if ensure_ascii else text


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationMarks(Extension):
    """`{% generation %}` tells a trainer which tokens are the model's own, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  # Jinja declares it

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str] | None = None) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationMarks]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, helpers | (special_tokens or {}))
        except jinja2.TemplateSyntaxError as error:
            raise DeploymentError(f"The chat template is broken at line {error.lineno}: {error}") from None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a checkpoint that has no template."""
        config = read_json(folder / "tokenizer_config.json", required=False)
        path = folder / "chat_template.jinja"
        source = path.read_text(encoding="utf-8-sig") if path.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        special_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        return cls(source, special_tokens) if source else None

    def render(self, messages: list[dict[str, Any]], add_generation_prompt: bool, extra: dict[str, Any]) -> str:
        try:
            return self._template.render(extra, messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template is a program, and the request is its input
            raise RequestError(f"The chat template rejected the request: {error}", param="messages") from None
