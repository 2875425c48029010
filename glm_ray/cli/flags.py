"""Makes a flag of every setting, so that a new setting needs no code here."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
import yaml
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from glm_ray.config.settings import AdmissionSettings, Settings

_PANELS = {"Settings": Settings.model_fields, "Admission's settings": AdmissionSettings.model_fields}
_FIELDS = Settings.model_fields | AdmissionSettings.model_fields
_BOOLEAN_WORDS = ("true", "false", "auto")


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def _alternatives(annotation: Any) -> Iterator[Any]:
    """The types and the literal values that an annotation allows."""
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif get_args(annotation):
        for argument in get_args(annotation):
            yield from _alternatives(argument)
    else:
        yield annotation


def _allows(field: FieldInfo, kind: type) -> bool:
    return kind in _alternatives(field.annotation)


def _is_mapping(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is dict or hasattr(field.annotation, "model_fields")


def _choices(field: FieldInfo) -> list[str]:
    words = [value for value in _alternatives(field.annotation) if isinstance(value, str)]
    return ["true", "false", *words] if _allows(field, bool) else words


def _option(key: str, field: FieldInfo, panel: str) -> Any:
    """It takes any text, since the settings' own validators give the better messages."""
    description = field.description or ""
    if not field.is_required() and not field.default_factory and field.default is not None:
        description += f" Default: {str(field.default).lower()}."
    metavar = "|".join(_choices(field)) or ("TEXT" if _allows(field, str) else "N")
    if _is_mapping(field):
        metavar = "JSON"
    option = typer.Option(flag_of(key), help=description, metavar=metavar, rich_help_panel=panel, show_default=False)
    return Annotated[str | None, option]


def with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer an option for each setting in place of the command's `**flags`."""
    signature = inspect.signature(command)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "flags"]
    for panel, fields in _PANELS.items():
        for key, field in fields.items():
            annotation = _option(key, field, panel)
            parameters.append(
                inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


class CommandWithSettings(TyperCommand):
    """Also reads `--prefix-cache` and `--no-prefix-cache`, and a key that is spelt with underscores, as in a file."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(map(_spelt_out, args, [*args[1:], ""])))


def _spelt_out(word: str, next_word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    key = name.replace("-", "_")
    if key in _FIELDS:
        is_bare = _allows(_FIELDS[key], bool) and not equals and next_word.lower() not in _BOOLEAN_WORDS
        return f"{flag_of(key)}=true" if is_bare else flag_of(key) + equals + value
    negated = key.removeprefix("no_")
    if negated in _FIELDS and _allows(_FIELDS[negated], bool) and not equals:
        return f"{flag_of(negated)}=false"
    return word


def given_values(flags: dict[str, str | None]) -> dict[str, Any]:
    """The flags that were given, with the values that a YAML file would have."""
    return {key: _value(text, _FIELDS[key]) for key, text in flags.items() if text is not None}


def _value(text: str, field: FieldInfo) -> Any:
    """Free text stays as it is: YAML would read the revision 1.10 as a number."""
    if not _allows(field, str) or text == "null" or text.startswith(("[", "{")):
        with suppress(yaml.YAMLError):
            return yaml.safe_load(text) if text else text
    return text


def as_flags(message: str) -> str:
    """Rewrites advice such as `mode: colocated, max_num_seqs: 8` as flags, for someone who has no file."""
    for key, field in _FIELDS.items():
        values = "|".join([r"\d+", "auto", *_choices(field)])
        message = re.sub(rf"\b{key}: (?=({values})\b)", f"{flag_of(key)} ", message)
    return re.sub(r"(--[a-z-]+ [\w.]+), (?=--)", r"\1 ", message)
