"""The types of the settings that shape the API: the model's names, requests' defaults, and origins and hosts."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from glm_ray.config.sizes import Size
from glm_ray.errors import unknown_key

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d{1,5})?")
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[1-9][0-9]{0,4})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _one_or_several_names(names: Any) -> Any:
    if isinstance(names, list):
        if not names or not all(isinstance(name, str) and name for name in names):
            raise ValueError("should be a name or a list of names, with any that looks like a number in quotes")
        return list(dict.fromkeys(names))
    if isinstance(names, bool | dict):
        raise ValueError("should be a name or a list of names")
    return names


Names = Annotated[str | list[str] | None, BeforeValidator(_one_or_several_names)]


def _as_a_browser_sends_it(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError(f"{text!r} should be a scheme and a host with no path, such as https://chat.example.com, or *")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _origins(value: Any) -> Any:
    origins = value.split(",") if isinstance(value, str) else value or []
    if not isinstance(origins, list | tuple):
        raise ValueError("should be a list, such as [https://chat.example.com]")
    return [_as_a_browser_sends_it(str(origin)) for origin in origins]


Origins = Annotated[list[str], BeforeValidator(_origins)]


def _hosts(value: Any) -> Any:
    hosts = value.split(",") if isinstance(value, str) else value or []
    if not isinstance(hosts, list | tuple):
        raise ValueError("should be a list, such as [images.example.com]")
    names = [str(host).strip().lower() for host in hosts]
    for name in names:
        if not _HOST.fullmatch(name):
            raise ValueError(f"{name!r} should be a host's whole name and perhaps a port, such as images.example.com")
    return names


Hosts = Annotated[list[str], BeforeValidator(_hosts)]


def _with_checked_thinking(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """A template would take the text "false" as true, and an effort that it doesn't know as the highest."""
    checked: dict[str, JsonValue] = {key: value for key, value in options.items() if value is not None}
    for key in checked.keys() & {"enable_thinking", "clear_thinking"}:
        if (word := str(checked[key]).lower()) not in ("true", "false"):
            raise ValueError(f"{key} should be true or false, not {checked[key]!r}")
        checked[key] = word == "true"
    if checked.get("reasoning_effort", "none") not in get_args(Effort):
        raise ValueError(f"reasoning_effort should be one of {', '.join(get_args(Effort))}")
    if checked.get("reasoning_effort") == "none":
        del checked["reasoning_effort"]
        checked["enable_thinking"] = False
    return checked


NULL_IS_EMPTY = BeforeValidator(lambda value: {} if value is None else value)
TemplateKwargs = Annotated[dict[str, JsonValue], NULL_IS_EMPTY, AfterValidator(_with_checked_thinking)]


class SamplingFields(BaseModel):
    """What a request may set, and the server may give a default for."""

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**63)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)


class GenerationOverrides(SamplingFields):
    """Under the names of generation_config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_new_tokens: Size = None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError('should be a mapping, such as {"temperature": 0.6, "max_new_tokens": 8192}')
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"{key}: {unknown_key(key, cls.model_fields)}")
        return values

    @property
    def sampling_defaults(self) -> dict[str, float]:
        return self.model_dump(exclude={"max_new_tokens"}, exclude_none=True)
