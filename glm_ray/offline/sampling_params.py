"""`SamplingParams`: the sampling fields of a request, under vLLM's names."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from glm_ray.api.protocols.openai.completions import CompletionRequest
from glm_ray.errors import RequestError


@dataclass(kw_only=True)
class SamplingParams:
    """Each field means what it does in the HTTP API, and None leaves it at its default there."""

    n: int = 1
    max_tokens: int | Literal["auto"] | None = "auto"  # auto: 16 in `generate`, no limit in `chat`. None: no limit
    min_tokens: int = 0
    temperature: float | None = None  # these four default to the checkpoint's generation_config.json
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each sampled token
    prompt_logprobs: int | None = None
    structured_outputs: dict[str, Any] | None = None  # such as {"json": schema} or {"choice": ["yes", "no"]}
    thinking_token_budget: int | None = None  # only for `chat`

    def __post_init__(self) -> None:
        """Refuses now what is wrong with any model, so that a job doesn't fail after a long load."""
        if self.max_tokens == 0:
            raise ValueError("max_tokens should be at least 1. To score a prompt, set it to 1 with prompt_logprobs.")
        try:
            CompletionRequest.from_values(self.request_fields(max_model_len=1) | {"prompt": [0]})
        except RequestError as error:
            raise ValueError(str(error)) from None

    def request_fields(self, max_model_len: int) -> dict[str, Any]:
        """As a body for /v1/completions has them."""
        values = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        if self.max_tokens is None:
            values["max_tokens"] = max_model_len
        elif self.max_tokens == "auto":
            values["max_tokens"] = None
        return values


def _plain(value: Any) -> Any:
    """With Python's numbers and lists in place of NumPy's and torch's."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
