"""Writes the llguidance grammar of a whole reply: free thinking, then a shaped answer or calls in GLM's own form."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from glm_ray.api.chat.tags import CALL, END_CALL, END_KEY, END_THINK, END_VALUE, KEY, TAGS, THINK, VALUE, Opening
from glm_ray.api.chat.tools import Tool, ToolUse
from glm_ray.api.grammars import validation
from glm_ray.api.grammars.schemas import Json, SchemaDocument, keywords_of, listed_values, types_of
from glm_ray.api.limits import MAX_GRAMMAR_BYTES
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

_TEXT = "/(?s:.*)/"
_MORE_TEXT = "/\\s*[^\\s<](?s:.*)/"  # which shows that the reasoning goes on after a call
_ANY_KEY = "/[^<\\s]([^<]{0,254}[^<\\s])?/"
_TOO_LARGE = f"the grammar is larger than {MAX_GRAMMAR_BYTES // 2**20} MiB"
# Or a mask would first write out all the text that must follow, which for /a{100000000}/ holds up a step for seconds.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_NEWLINE = '"\\n"?'  # GLM-4.5 writes one between tags, and later models none
BLANKS = r"[ \t\n]{1,64}"  # bounded, or a model could write blanks to the end
_PART_BYTES = 32  # what reading one part of a schema counts as, against the limit on size
_MAX_TRIED_KEYWORDS = 1024  # each takes about a millisecond


class Shape(NamedTuple):
    """Of an answer."""

    schema: Json | str  # a JSON schema, or a grammar in GBNF or Lark
    is_strict: bool  # if not, keywords that no grammar can follow are passed over
    field: str  # of the request
    blanks: str = BLANKS  # the regex of what may stand between JSON's tokens

    @property
    def is_verbatim(self) -> bool:
        return isinstance(self.schema, str)


class _UnsupportedError(Exception):
    pass


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Json, is_lenient: bool, blanks: str = BLANKS) -> str:
    spacing = {"whitespace_pattern": blanks} if blanks else {"whitespace_flexible": False}
    options = {"x-guidance": spacing | {"lenient": is_lenient, "coerce_one_of": is_lenient}}
    return f"%json {json.dumps(schema | options, ensure_ascii=False)}"


class _Writer:
    def __init__(self, model: ServedModel, size: int = 0) -> None:
        self._tag_ids = model.tokenizer.tag_ids
        self._names: dict[tuple[str, str], str] = {}
        self._values: dict[tuple[str, str, str], str] = {}  # by tool, base and schema
        self.size = size  # of all that was written, repeats too: the limit then bounds the work

    def source(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join([_NO_FORCING, f"start: {start}", *rules])

    def rule(self, body: str, options: str = "", letter: str = "r") -> str:
        """With a capital `letter`, a terminal."""
        self._count(len(body.encode()))
        return self._names.setdefault((options, body), f"{letter}{len(self._names)}")

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > MAX_GRAMMAR_BYTES:
            raise _UnsupportedError(_TOO_LARGE)

    def tag(self, tag: str) -> str:
        return f"<[{self._tag_ids[tag]}]>" if tag in self._tag_ids else _literal(tag)

    def until(self, tag: str, text: str = _TEXT) -> str:
        """Text and then the tag. One that is no token of its own has to be looked for in the text."""
        return f"{text} {self.tag(tag)}" if tag in self._tag_ids else self.rule(text, f"[suffix={_literal(tag)}]")

    def json(self, schema: Json, is_lenient: bool, blanks: str = BLANKS) -> str:
        return self.rule(_json(schema, is_lenient, blanks))

    def answer(self, shape: Shape) -> str:
        if isinstance(shape.schema, str):
            return "@answer"
        return self.json(SchemaDocument(shape.schema).standalone(shape.schema), not shape.is_strict, shape.blanks)

    def thinking(self, answer: str, calls: str | None) -> str:
        """As the parser reads it: calls may end the reply, unless more reasoning follows them."""
        closed = f"{self.until(END_THINK)} {answer}"
        if calls is None:
            return closed
        called = f"{self.until(CALL)} {calls} ({self.until(CALL, _MORE_TEXT)} {calls})*"
        closed_at_once = f"{_NEWLINE} {self.tag(END_THINK)} ({answer})?"
        closed_later = f"{self.until(END_THINK, _MORE_TEXT)} {answer}"
        return f"{closed} | {called} ({closed_at_once} | {closed_later})?"

    def calls(self, tools: list[Tool], is_parallel: bool) -> str:
        """From just after the first opening tag."""
        bodies = (f"{_literal(tool.name)} {_NEWLINE} {self.arguments(tool)}" for tool in tools)
        call = self.rule(f"({' | '.join(map(self.rule, bodies))}) {self.tag(END_CALL)}")
        return f"{call} ({_NEWLINE} {self.tag(CALL)} {call})*" if is_parallel else call

    def arguments(self, tool: Tool) -> str:
        if not tool.is_constrained:
            return self._argument(_ANY_KEY, self._any_string()) + "*"
        properties, required, others, shortfall = tool.signature
        if shortfall and tool.is_strict:
            raise _UnsupportedError(shortfall)
        arguments = [
            self._argument(_literal(key), self._value(tool, schema)) + "?" * (key not in required)
            for key, schema in properties.items()
            if schema is not False
        ]
        if others is not False:
            named = " | ".join(map(_literal, properties))
            key = self.rule(f"{_ANY_KEY} & ~({named})", letter="K") if named else _ANY_KEY
            arguments.append(self._argument(key, self._value(tool, others)) + "*")
        return " ".join(arguments)

    def _argument(self, key: str, value: str) -> str:
        return self.rule(f"{self.tag(KEY)} {key} {self.tag(END_KEY)} {_NEWLINE} {self.tag(VALUE)} {value} {_NEWLINE}")

    def _any_string(self) -> str:
        quotable = [str(self._tag_ids[tag]) for tag in TAGS if tag in self._tag_ids and tag not in (VALUE, END_VALUE)]
        before = f"({_TEXT} <[{','.join(quotable)}]>)* " if quotable and END_VALUE in self._tag_ids else ""
        return self.rule(before + self.until(END_VALUE))

    def _value(self, tool: Tool, schema: Any) -> str:
        """With its closing tag."""
        key = tool.name, tool.document.base_of(schema), json.dumps(keywords_of(schema) or schema)
        if key not in self._values:
            self._values[key] = self._new_value(tool, schema)
        return self._values[key]

    def _new_value(self, tool: Tool, schema: Any) -> str:
        parts_before = tool.document.parts_read
        alternatives = list(tool.document.alternatives(schema))
        self._count(_PART_BYTES * (tool.document.parts_read - parts_before))
        if not tool.is_raw(schema):
            return f"{self.json(tool.document.standalone(schema), not tool.is_strict)} {self.tag(END_VALUE)}"
        if forms := [form for own in alternatives for form in self._raw_forms(own)]:
            return self.rule(" | ".join(forms))
        raise _UnsupportedError("one of its properties can have no value")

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
        elif schema.get("nullable"):
            listed = [*listed, None]
        spelt = (value if isinstance(value, str) else json.dumps(value) for value in listed)
        return forms + [f"{_literal(text)} {self.tag(END_VALUE)}" for text in spelt]


def _salted(source: str, cache_salt: bytes) -> str:
    """Compiled grammars are cached by their source, and a quick reply would tell who else has sent this schema."""
    return f"{source}\n// {cache_salt.hex()}\n"


def _with_answer(source: str, grammar: str, cache_salt: bytes) -> str:
    """The client's grammar is parsed apart from ours, which has no name: it can't reach or redefine our rules."""
    try:
        answer = {"name": "answer", "lark_grammar": validation.as_lark(grammar, cache_salt)}
    except ValueError as error:
        raise _UnsupportedError(str(error)) from None
    both = json.dumps({"grammars": [{"lark_grammar": source}, answer]}, ensure_ascii=False)
    if len(both) > MAX_GRAMMAR_BYTES:
        raise _UnsupportedError(_TOO_LARGE)
    return both


def _reply(
    model: ServedModel, opening: Opening, use: ToolUse, tools: list[Tool], shape: Shape | None, cache_salt: bytes
) -> str:
    writer = _Writer(model)
    calls = writer.calls(tools, use.is_parallel) if tools else None
    answers = [f"{_NEWLINE} {writer.tag(CALL)} {calls}"] if calls else []
    if use.mode != "required":
        free = [_TEXT, f"{writer.until(CALL)} {calls}"]
        answers = [*answers, writer.answer(shape)] if shape else free
    answer = writer.rule(" | ".join(answers))
    # A newline before the client's own grammar could not be told from one of the answer's.
    past_thinking = answer if shape and shape.is_verbatim else f"{_NEWLINE} {answer}"
    thinking = writer.thinking(past_thinking, calls)
    starts = {"thinking": thinking, "answer": past_thinking}
    if THINK in model.tokenizer.tag_ids:
        starts["fresh"] = f"{answer} | {_NEWLINE} {writer.tag(THINK)} ({thinking})"
    source = _salted(writer.source(starts.get(opening, answer)), cache_salt)
    if shape and isinstance(shape.schema, str):
        source = _with_answer(source, shape.schema, cache_salt)
    if fault := validation.compile_errors(source)[0]:
        raise _UnsupportedError(fault)
    return source


def _enforceable(model: ServedModel, tools: list[Tool], cache_salt: bytes) -> list[Tool]:
    """A schema that isn't strict is only a wish, so one that no grammar can follow leaves its arguments free."""
    sources, faults, size = {}, dict[str, str | None](), 0
    for tool in (tool for tool in tools if tool.is_constrained):
        try:
            writer = _Writer(model, size)
            sources[tool.name], size = writer.source(writer.calls([tool], is_parallel=False)), writer.size
        except _UnsupportedError as error:
            faults[tool.name], size = str(error), writer.size
    faults |= zip(
        sources, validation.compile_errors(*(_salted(each, cache_salt) for each in sources.values())), strict=True
    )
    if failed := next((tool.name for tool in tools if tool.is_strict and faults[tool.name]), None):
        message = f"Among tools, the schema of {failed!r} is strict and can't be enforced: {faults[failed]}."
        raise RequestError(message, param="tools")
    return [replace(tool, is_constrained=False) if faults.get(tool.name) else tool for tool in tools]


def _is_ordinary(keyword: str, value: Any) -> bool:
    """Most of a schema is, and needs no trial."""
    if keyword in ("required", "enum"):
        return isinstance(value, list) and set(map(type, value)) == {str}
    return keyword.startswith(("min", "max")) and type(value) is int and 0 <= value < 2**16


def _followable(schemas: list[Json], cache_salt: bytes) -> list[Json]:
    """Each without the keywords that llguidance fails on, even when it is lenient: a lookahead, a broken reference.

    Only llguidance knows which those are, so every distinct one is tried alone. A schema that has none stays as it is.
    """

    def spelt(keyword: str, value: Any) -> str:
        return json.dumps({keyword: value})

    uses: list[set[str]] = []

    def note(keyword: str, value: Any) -> bool:
        if not _is_ordinary(keyword, value):
            uses[-1].add(spelt(keyword, value))
        return True

    for schema in schemas:
        uses.append(set())
        SchemaDocument(schema).standalone(schema, note)
    patterns_first = sorted(set[str]().union(*uses), key=lambda use: (not use.startswith('{"pattern'), len(use), use))
    tried = patterns_first[:_MAX_TRIED_KEYWORDS][::-1]  # one that kills the trial takes all after it along
    sources = [_salted(f"start: {_json(json.loads(use), is_lenient=True)}", cache_salt) for use in tried]
    failing = {
        use for use, fault in zip(tried, validation.compile_errors(*sources) if sources else [], strict=True) if fault
    }
    return [
        SchemaDocument(schema).standalone(schema, lambda *use: spelt(*use) not in failing) if own & failing else schema
        for schema, own in zip(schemas, uses, strict=True)
    ]


def _attempts(
    model: ServedModel, tools: list[Tool], shape: Shape | None, cache_salt: bytes
) -> Iterator[tuple[list[Tool], Shape | None]]:
    """Each enforces less of what is not strict than the one before."""
    yield tools, shape
    if shape and isinstance(shape.schema, dict) and not shape.is_strict:
        [schema] = _followable([shape.schema], cache_salt)
        if schema and schema is not shape.schema:  # if nothing of it is left, the client had better know
            yield tools, (shape := shape._replace(schema=schema))
    wishes = {tool.name: tool.parameters for tool in tools if tool.is_constrained and not tool.is_strict}
    followable = dict(zip(wishes, _followable(list(wishes.values()), cache_salt), strict=True))
    if followable != wishes:
        tools = [replace(tool, parameters=followable.get(tool.name, tool.parameters)) for tool in tools]
        yield tools, shape
    if any(tool.is_constrained for tool in tools) and (fewer := _enforceable(model, tools, cache_salt)) != tools:
        yield (tools := fewer), shape
    if (only_strict := [replace(tool, is_constrained=tool.is_strict) for tool in tools]) != tools:
        yield only_strict, shape  # each compiles, but together they are too large


def constrain(
    model: ServedModel, opening: Opening, use: ToolUse, shape: Shape | None, cache_salt: bytes = b""
) -> tuple[str | None, list[Tool]]:
    """The grammar, if the reply needs one, and the tools that may be called, as the parser is to know them."""
    is_required = use.mode == "required"
    tools = [
        replace(tool, is_constrained=tool.is_constrained or tool.is_strict or is_required)
        for tool in use.callable_tools
    ]
    if shape is None and not any(tool.is_constrained or use.allowed is not None for tool in tools):
        return None, tools
    field, cause = shape.field if shape else "tools", "this checkpoint has no end token, or no byte-level tokenizer"
    try:
        for own_tools, own_shape in _attempts(model, tools, shape, cache_salt) if model.vocabulary else ():
            try:
                return _reply(model, opening, use, own_tools, own_shape, cache_salt), own_tools
            except _UnsupportedError as error:
                cause = str(error)
    except TimeoutError:
        cause = f"it took more than {validation.TIMEOUT_S} s to compile"
    subject = "constraint" if shape and shape.is_verbatim else "schema"
    raise RequestError(f"The {subject} in {field} can't be enforced: {cause}.", param=field)
