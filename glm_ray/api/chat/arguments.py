"""A tool call's arguments: clients send a JSON string, and chat templates take an object."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from glm_ray.api.json_limits import measure
from glm_ray.api.json_text import Json, read_json
from glm_ray.api.limits import MAX_VALUES


class ArgumentsReader:
    """The body's limit on values doesn't count those within strings, so the calls of one reader share one more."""

    def __init__(self) -> None:
        self._num_values = 0

    def read(self, arguments: Any) -> Json:
        """Never fails. What is no JSON object, or is past a limit, is kept as one argument named `arguments`."""
        value = self._parse(arguments) if isinstance(arguments, str) else arguments
        if value is None:
            return {}
        return value if isinstance(value, dict) else {"arguments": arguments}

    def _parse(self, arguments: str) -> Any:
        """Returns the string itself if it can't be parsed."""
        text = arguments.strip().encode()
        size = measure(text)
        self._num_values += size.num_values
        if self._num_values > MAX_VALUES or size.exceeded_limit():
            return arguments
        try:
            return read_json(text) if text else None
        except ValueError as error:
            is_cut_off = str(error).startswith("EOF")  # Clients also send back a call that max_tokens ended.
        if is_cut_off:
            with suppress(ValueError):
                return from_json(arguments, allow_partial="trailing-strings")
        return arguments
