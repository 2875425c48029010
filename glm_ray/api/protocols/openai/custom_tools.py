"""OpenAI's custom tools take free text. GLM knows only functions, so each becomes a function of one string."""

from typing import Any

from glm_ray.api.chat.arguments import ArgumentsReader
from glm_ray.api.chat.tools import Tool
from glm_ray.api.json_text import Json

_KEY = "input"


def custom_tool(name: str, description: str | None, grammar: Json) -> Tool:
    text = {"type": "string"}
    if definition := grammar.get("definition"):
        text["description"] = f"Must follow this {grammar.get('syntax')} grammar:\n{definition}"
    parameters = {"type": "object", "properties": {_KEY: text}, "required": [_KEY]}
    return Tool.function(name, description, parameters, is_strict=False)


def custom_arguments(text: Any) -> Json:
    return {_KEY: text}


def custom_input(arguments: str) -> str:
    """If the model wrote it under another key, the client gets all of the arguments, so that nothing is lost."""
    text = ArgumentsReader().read(arguments).get(_KEY)
    return text if isinstance(text, str) else arguments
