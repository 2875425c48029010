"""Makes a flag of every setting, so that a new setting needs no code here."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
import yaml
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from glm_ray.cli import foreign_flags
from glm_ray.cli.foreign_flags import is_flag, values_at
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


def _is_list(field: FieldInfo) -> bool:
    return list[str] in (field.annotation, *get_args(field.annotation))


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
    """Also reads `--prefix-cache` and `--no-prefix-cache`, a key that is spelt with underscores, as in a file, and
    vLLM's ways to write lists and mappings. It answers vLLM's and SGLang's own flags with ours.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            name: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for name in (*option.opts, *option.secondary_opts)
            if is_flag(name)
        }
        words = _with_joined_mappings(args)
        words = _with_joined_lists(list(map(_spelt_out, words, [*words[1:], ""])), options)
        if advice := foreign_flags.answer(f"glm-ray {self.name}", words, options):
            typer.echo(advice, err=True)
            raise typer.Exit(2)
        return super().parse_args(ctx, words)


def _with_joined_mappings(words: list[str]) -> list[str]:
    """`--config.a 1 --config.b=x` becomes `--config '{"a": 1, "b": "x"}'`, where the first of them stood."""
    joined: list[str | dict[str, Any]] = []
    mappings: dict[str, dict[str, Any]] = {}
    remaining = iter(words)
    for word in remaining:
        if not (match := re.fullmatch(r"(--?[A-Za-z][\w-]*)\.([\w.-]+)(?:=(.*))?", word, re.DOTALL)):
            joined.append(word)
            continue
        name, key, text = match[1].replace("_", "-"), match[2].replace("-", "_"), match[3]
        if name not in mappings:
            joined += [name, mappings.setdefault(name, {})]
        mappings[name][key] = text = next(remaining, "") if text is None else text
        with suppress(ValueError):
            mappings[name][key] = json.loads(text)
    return [word if isinstance(word, str) else json.dumps(word, ensure_ascii=False) for word in joined]


def _with_joined_lists(words: list[str], options: dict[str, bool]) -> list[str]:
    """`--names a b` becomes `--names '["a", "b"]'`, but only after the model: before it, `b` is the model."""
    joined, index, has_model = [], 0, False
    while index < len(words):
        word, values = words[index], values_at(words, index + 1)
        name = word.partition("=")[0]
        field = _FIELDS.get(name[2:].replace("-", "_")) if word in options else None
        if field and _is_list(field) and has_model and len(values) > 1:
            joined += [word, json.dumps(values, ensure_ascii=False)]
            index += 1 + len(values)
            continue
        has_model = has_model or not is_flag(word) or name in ("--model", "--model-path")
        is_switch = word != name or not options.get(word, True)
        length = 2 if is_flag(word) and values and not is_switch else 1
        joined += words[index : index + length]
        index += length
    return joined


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
    message = re.sub(r"\b(prefill|decode)\.--", r"--\1.", message)
    return re.sub(r"(--[a-z.-]+ [\w.]+), (?=--)", r"\1 ", message)
