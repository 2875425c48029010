"""Writes the llguidance grammar of a whole reply: free thinking, and then JSON or tool calls in GLM's own form."""

import json
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from glm_ray.api.limits import MOST_GRAMMAR_BYTES
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tags import CALL, END_CALL, END_KEY, END_THINK, END_VALUE, KEY, TAGS, THINK, VALUE, Opening
from glm_ray.api.tools import Json, Tool, ToolUse, listed_values, types_of
from glm_ray.errors import RequestError

_TEXT = "/(?s:.*)/"
_NEWLINE = '"\\n"?'  # GLM-4.5 writes one between tags, and later models none
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,64}"}  # bounded, or a model could write blanks to the end
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


class _UnsupportedError(Exception):
    pass


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Writer:
    def __init__(self, model: ServedModel) -> None:
        self._model, self._tag_ids = model, model.tokenizer.tag_ids
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    def checked(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        source = "\n".join([f"start: {start}", *rules])
        assert self._model.vocabulary
        limits = LLParserLimits(verbose_errors=False)
        if error := LLMatcher(self._model.vocabulary, source, log_level=0, limits=limits).get_error():
            cause = error.partition("\n")[0].split("): ", 1)[-1][:300]
            raise _UnsupportedError("it has too many parts" if "symbols.len()" in cause else cause)
        return source

    def rule(self, body: str, options: str = "") -> str:
        if (options, body) not in self._names:
            self._names[options, body] = f"r{len(self._names)}"
            self._size += len(body)
        if self._size > MOST_GRAMMAR_BYTES:
            raise _UnsupportedError(f"the grammar is larger than {MOST_GRAMMAR_BYTES // 2**20} MiB")
        return self._names[options, body]

    def tag(self, tag: str) -> str:
        return f"<[{self._tag_ids[tag]}]>" if tag in self._tag_ids else _literal(tag)

    def until(self, tag: str, text: str = _TEXT) -> str:
        """Text and then the tag. One that is no token of its own has to be looked for in the text."""
        return f"{text} {self.tag(tag)}" if tag in self._tag_ids else self.rule(text, f"[suffix={_literal(tag)}]")

    def json(self, schema: Any, is_lenient: bool = False) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        options = {"x-guidance": _JSON_OPTIONS | {"lenient": is_lenient}}
        return self.rule(f"%json {json.dumps(schema | options, ensure_ascii=False)}")

    def calls(self, tools: list[Tool], is_parallel: bool) -> str:
        """From just after the first opening tag."""
        bodies = (f"{_literal(tool.name)} {_NEWLINE} {self.arguments(tool)}" for tool in tools)
        call = self.rule(f"({' | '.join(map(self.rule, bodies))}) {self.tag(END_CALL)}")
        return f"{call} ({_NEWLINE} {self.tag(CALL)} {call})*" if is_parallel else call

    def arguments(self, tool: Tool) -> str:
        if not tool.is_constrained:
            return self._argument("/[^<]{1,256}/", self._any_string()) + "*"
        shapes = list(tool.alternatives(tool.parameters))
        if len(shapes) != 1 or shapes[0].keys() - _OBJECT_KEYWORDS or "object" not in types_of(shapes[0]):
            raise _UnsupportedError(f"its top must be one object, with no keywords but {sorted(_OBJECT_KEYWORDS)}")
        properties, required = shapes[0].get("properties", {}), shapes[0].get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise _UnsupportedError("properties must be an object, and required a list")
        if not all(isinstance(key, str) and key in properties for key in required):
            raise _UnsupportedError("required names a key that properties lacks")
        return " ".join(
            self._argument(_literal(key), self._value(tool, schema)) + "?" * (key not in required)
            for key, schema in properties.items()
        )

    def _argument(self, key: str, value: str) -> str:
        return self.rule(f"{self.tag(KEY)} {key} {self.tag(END_KEY)} {_NEWLINE} {self.tag(VALUE)} {value} {_NEWLINE}")

    def _any_string(self) -> str:
        quotable = [str(self._tag_ids[tag]) for tag in TAGS if tag in self._tag_ids and tag not in (VALUE, END_VALUE)]
        before = f"({_TEXT} <[{','.join(quotable)}]>)* " if quotable and END_VALUE in self._tag_ids else ""
        return self.rule(before + self.until(END_VALUE))

    def _value(self, tool: Tool, schema: Any) -> str:
        """With its closing tag."""
        if tool.is_raw(schema):
            if forms := [form for each in tool.alternatives(schema) for form in self._raw_forms(each)]:
                return self.rule(" | ".join(forms))
            raise _UnsupportedError("one of its properties can have no value")
        if '"$ref"' in json.dumps(schema):  # the value's schema stands alone, so the tool's goes into it
            own = {key: part for key, part in tool.parameters.items() if key != "$id"}
            whole = {"allOf": [schema], "$defs": {"tool": own}}
            schema = json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        return f"{self.json(schema, is_lenient=not tool.is_strict)} {self.tag(END_VALUE)}"

    def _raw_forms(self, schema: Json) -> list[str]:
        types, listed, forms = types_of(schema), listed_values(schema), []
        if listed is None:
            listed = [None] * ("null" in types) + [True, False] * ("boolean" in types)
            fewest, most = schema.get("minLength", 0), schema.get("maxLength", "")
            if "string" in types and (fewest, most) == (0, ""):
                return [self._any_string()]
            if "string" in types:
                if type(fewest) is not int or (most != "" and type(most) is not int):
                    raise _UnsupportedError("minLength and maxLength must be whole numbers")
                forms.append(self.until(END_VALUE, f"/(?s:.{{{fewest},{most}}})/"))
        spelt = (value if isinstance(value, str) else json.dumps(value) for value in listed)
        return forms + [f"{_literal(text)} {self.tag(END_VALUE)}" for text in spelt]


def _reply(model: ServedModel, opening: Opening, use: ToolUse, tools: list[Tool], schema: Json | None) -> str:
    writer = _Writer(model)
    calls = writer.calls(tools, use.is_parallel) if tools else None
    answers = [f"{_NEWLINE} {writer.tag(CALL)} {calls}"] if calls else []
    if use.mode != "required":
        answers = [*answers, writer.json(schema)] if schema is not None else [_TEXT, f"{writer.until(CALL)} {calls}"]
    answer = writer.rule(" | ".join(answers))
    past_thinking = f"{_NEWLINE} {answer}"
    if opening == "thinking":
        return writer.checked(f"{writer.until(END_THINK)} {past_thinking}")
    if opening == "fresh" and THINK in model.tokenizer.tag_ids:
        return writer.checked(f"{answer} | {_NEWLINE} {writer.tag(THINK)} {writer.until(END_THINK)} {past_thinking}")
    return writer.checked(past_thinking if opening == "answer" else answer)


def _enforceable(model: ServedModel, tool: Tool) -> Tool:
    """A schema that isn't strict is only a wish, so one that no grammar can follow leaves its arguments free."""
    try:
        writer = _Writer(model)
        writer.checked(writer.calls([tool], is_parallel=False))
    except _UnsupportedError as error:
        if tool.is_strict:
            message = f"Among tools, the schema of {tool.name!r} is strict and can't be enforced: {error}."
            raise RequestError(message, param="tools") from None
        return replace(tool, is_constrained=False)
    return tool


def constrain(
    model: ServedModel, opening: Opening, use: ToolUse, schema: Json | None, schema_field: str
) -> tuple[str | None, list[Tool]]:
    """The grammar, if the reply needs one, and the tools that may be called, as the parser is to know them."""
    tools = [replace(tool, is_constrained=tool.is_strict or use.mode == "required") for tool in use.callable]
    if schema is None and not any(tool.is_constrained or use.allowed is not None for tool in tools):
        return None, tools
    field = "tools" if schema is None else schema_field
    if model.vocabulary is None:
        raise RequestError(
            f"This checkpoint has no end token or no byte-level tokenizer, which {field} needs here.", param=field
        )
    tools = [_enforceable(model, tool) if tool.is_constrained else tool for tool in tools]
    only_strict = [replace(tool, is_constrained=tool.is_strict) for tool in tools]
    for attempt in [tools] if tools == only_strict else [tools, only_strict]:  # together they may be too large
        try:
            return _reply(model, opening, use, attempt, schema), attempt
        except _UnsupportedError as error:
            cause = error
    raise RequestError(f"The schema in {field} can't be enforced: {cause}.", param=field)
