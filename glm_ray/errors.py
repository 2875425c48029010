"""Errors whose message is meant for a person."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import ValidationError

Cause = Literal[  # of a refusal, as /metrics labels it
    "invalid_request",
    "too_long",
    "unauthorized",
    "not_ready",
    "body_timeout",
    "ingress_full",
    "key_limit",
    "queue_full",
    "queue_timeout",
    "power_budget",
    "replays_exhausted",
    "non_finite_logits",
    "internal_error",
]
_CAUSES: dict[int, Cause] = {401: "unauthorized", 413: "too_long", 500: "internal_error", 503: "not_ready"}


class DeploymentError(Exception):
    """The settings, the checkpoint or the hardware rule out serving. The message says what would work."""


class CommandError(Exception):
    """A `glm-ray` command can't do what it was asked to."""


class GenerationError(RuntimeError):
    """Some prompts of an `LLM` call failed while they ran. `outputs` has the others' results, and None for these."""

    def __init__(self, failures: dict[int, str], outputs: list[Any]) -> None:
        super().__init__(failures, outputs)
        self.failures, self.outputs = failures, outputs

    def __str__(self) -> str:
        first = min(self.failures)
        count = f"{len(self.failures)} of {len(self.outputs)} prompts failed"
        return f"{count}, and this error's `outputs` has the rest. Prompt {first}: {self.failures[first]}"


class RequestError(Exception):
    """One request can't be served. `status` is the HTTP status, and `param` the field at fault."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        cause: Cause | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.cause = cause or _CAUSES.get(status, "invalid_request")


class PromptTooLongError(RequestError):
    """Clients know it by its first words, and then shorten the conversation."""

    def __init__(self, prompt_tokens: int, max_model_len: int, param: str) -> None:
        message = (
            f"This model's maximum context length is {max_model_len} tokens (max_model_len). However, the prompt "
            f"has at least {prompt_tokens} tokens, and the reply needs one more."
        )
        super().__init__(message, 400, param, "context_length_exceeded", "too_long")
        self.prompt_tokens, self.max_model_len = prompt_tokens, max_model_len


def unknown_key(key: object, known: Iterable[str], missing: Iterable[str] = ()) -> str:
    """A required key that is `missing` is the likelier one: `modle` is nearer to `mode`, and means `model`."""
    word = str(key).lower()
    nearest = get_close_matches(word, missing, 1, cutoff=0.7) or get_close_matches(word, known, 1, cutoff=0.5)
    return f"unknown key (the nearest is {nearest[0]})" if nearest else "unknown key"


def describe(error: ValidationError, keys: Iterable[str] = (), max_findings: int = 3, section: str = "") -> str:
    """pydantic's findings on one line, without the input, which may be a whole prompt."""
    missing = [str(finding["loc"][-1]) for finding in error.errors() if finding["type"] == "missing"]
    unknown_keys_first = sorted(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")
    descriptions = []
    for finding in unknown_keys_first[:max_findings]:
        place = ".".join(str(part) for part in (section, *finding["loc"]) if part != "")
        reason = finding["msg"].removeprefix("Value error, ")
        if finding["type"] == "extra_forbidden":
            reason = unknown_key(finding["loc"][-1], keys, missing)
        descriptions.append(f"{place}: {reason}" if place else reason)
    return "; ".join(descriptions)
