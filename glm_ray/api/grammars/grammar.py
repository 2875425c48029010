"""The grammar of a whole reply: free reasoning, and then a constrained answer or tool calls.

A strict schema is enforced in full or refused. Of any other, as much is enforced as llguidance can compile.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from glm_ray.api.chat.tags import CALL, THINK, Opening
from glm_ray.api.chat.tools import Tool, ToolUse
from glm_ray.api.grammars import validation
from glm_ray.api.grammars.schemas import SchemaDocument
from glm_ray.api.grammars.writer import (
    ANY_TEXT,
    JSON_WHITESPACE,
    OPTIONAL_NEWLINE,
    GrammarWriter,
    UnenforceableError,
    check_size,
    json_expression,
)
from glm_ray.api.json_text import Json
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

_MAX_PROBED_KEYWORDS = 1024  # Each takes about a millisecond to compile.
_CLIENT_GRAMMAR_NAME = "answer"


class Shape(NamedTuple):
    """The constraint that a request's structured output puts on the answer."""

    schema: Json | str  # a JSON schema, or a grammar in GBNF or Lark
    is_strict: bool  # If not, keywords that no grammar can enforce are passed over.
    field: str  # of the request, for error messages
    whitespace_pattern: str = JSON_WHITESPACE  # what may stand between JSON's tokens

    @property
    def is_verbatim(self) -> bool:
        """A client's own grammar decides every character of the answer, even newlines at its start."""
        return isinstance(self.schema, str)


class ReplyGrammar(NamedTuple):
    source: str | None  # None if the reply is free
    tools: list[Tool]  # that may be called. `is_constrained` tells the parser which ones the grammar enforces


def constrain(
    model: ServedModel, opening: Opening, tool_use: ToolUse, constraint: Shape | None, cache_salt: bytes = b""
) -> ReplyGrammar:
    """Raises RequestError if what is strict can't be enforced."""
    is_call_required = tool_use.mode == "required"
    tools = [
        replace(tool, is_constrained=tool.is_constrained or tool.is_strict or is_call_required)
        for tool in tool_use.callable_tools
    ]
    restricts_names = bool(tools) and tool_use.allowed_names is not None
    if constraint is None and not restricts_names and not any(tool.is_constrained for tool in tools):
        return ReplyGrammar(None, tools)
    if model.vocabulary is None:
        raise _refusal(constraint, "this checkpoint has no end token, or no byte-level tokenizer")

    try:
        for relaxed_tools, relaxed_constraint in _relaxations(model, tools, constraint, cache_salt):
            try:
                source = _compiled_source(model, opening, tool_use, relaxed_tools, relaxed_constraint, cache_salt)
            except UnenforceableError as error:
                cause = str(error)
            else:
                return ReplyGrammar(source, relaxed_tools)
    except TimeoutError:
        cause = f"it took more than {validation.TIMEOUT_S} s to compile"
    raise _refusal(constraint, cause)


def _refusal(constraint: Shape | None, cause: str) -> RequestError:
    field = constraint.field if constraint else "tools"
    subject = "constraint" if constraint and constraint.is_verbatim else "schema"
    return RequestError(f"The {subject} in {field} can't be enforced: {cause}.", param=field)


def _compiled_source(
    model: ServedModel,
    opening: Opening,
    tool_use: ToolUse,
    tools: list[Tool],
    constraint: Shape | None,
    cache_salt: bytes,
) -> str:
    """A grammar that is known to compile. Raises UnenforceableError."""
    writer = GrammarWriter(model.tokenizer.tag_ids)
    calls = writer.calls(tools, tool_use.is_parallel) if tools else None
    only_calls = [f"{OPTIONAL_NEWLINE} {writer.tag(CALL)} {calls}"] if calls else []
    if tool_use.mode == "required":
        answers = only_calls
    elif constraint:
        answers = [*only_calls, _constrained_answer(writer, constraint)]
    else:
        answers = [ANY_TEXT, f"{writer.until(CALL)} {calls}"]
    answer = writer.rule(" | ".join(answers))

    # A newline before the client's own grammar could not be told from one that belongs to the answer.
    after_thinking = answer if constraint and constraint.is_verbatim else f"{OPTIONAL_NEWLINE} {answer}"
    if opening == "thinking":
        start = writer.thinking(after_thinking, calls)
    elif opening == "answer":
        start = after_thinking
    elif opening == "fresh" and THINK in model.tokenizer.tag_ids:
        start = f"{answer} | {OPTIONAL_NEWLINE} {writer.tag(THINK)} ({writer.thinking(after_thinking, calls)})"
    else:
        start = answer

    source = _salted(writer.source(start), cache_salt)
    if constraint and isinstance(constraint.schema, str):
        source = _with_client_grammar(source, constraint.schema, cache_salt)
    [error] = validation.compile_errors(source)
    if error:
        raise UnenforceableError(error)
    return source


def _constrained_answer(writer: GrammarWriter, constraint: Shape) -> str:
    if isinstance(constraint.schema, str):
        return f"@{_CLIENT_GRAMMAR_NAME}"
    schema = SchemaDocument(constraint.schema).standalone(constraint.schema)
    return writer.rule(json_expression(schema, not constraint.is_strict, constraint.whitespace_pattern))


def _salted(source: str, cache_salt: bytes) -> str:
    """Compiled grammars are cached by their source, and a quick reply would tell who else has sent this schema."""
    return f"{source}\n// {cache_salt.hex()}\n"


def _with_client_grammar(source: str, client_grammar: str, cache_salt: bytes) -> str:
    """The client's grammar is parsed apart from ours, which has no name, so it can't reach or redefine our rules."""
    try:
        lark = validation.as_lark(client_grammar, cache_salt)
    except ValueError as error:
        raise UnenforceableError(str(error)) from None
    grammars = [{"lark_grammar": source}, {"name": _CLIENT_GRAMMAR_NAME, "lark_grammar": lark}]
    combined = json.dumps({"grammars": grammars}, ensure_ascii=False)
    check_size(len(combined))
    return combined


def _relaxations(
    model: ServedModel, tools: list[Tool], constraint: Shape | None, cache_salt: bytes
) -> Iterator[tuple[list[Tool], Shape | None]]:
    """The tools and the constraint as they were sent, and then versions that enforce ever less of what isn't strict."""
    yield tools, constraint

    # The answer's schema loses the keywords that fail. If nothing of it is left, the client had better be told.
    if constraint and isinstance(constraint.schema, dict) and not constraint.is_strict:
        [schema] = _without_failing_keywords([constraint.schema], cache_salt)
        if schema and schema is not constraint.schema:
            constraint = constraint._replace(schema=schema)
            yield tools, constraint

    # So do the tools' schemas.
    schemas = {tool.name: tool.parameters for tool in tools if tool.is_constrained and not tool.is_strict}
    relaxed_schemas = dict(zip(schemas, _without_failing_keywords(list(schemas.values()), cache_salt), strict=True))
    if relaxed_schemas != schemas:
        tools = [replace(tool, parameters=relaxed_schemas.get(tool.name, tool.parameters)) for tool in tools]
        yield tools, constraint

    # A tool whose schema still fails may have any arguments.
    if any(tool.is_constrained for tool in tools):
        relaxed_tools = _with_failing_tools_unconstrained(model, tools, cache_salt)
        if relaxed_tools != tools:
            tools = relaxed_tools
            yield tools, constraint

    # Each tool compiles alone, but together they are too large.
    only_strict = [replace(tool, is_constrained=tool.is_strict) for tool in tools]
    if only_strict != tools:
        yield only_strict, constraint


def _with_failing_tools_unconstrained(model: ServedModel, tools: list[Tool], cache_salt: bytes) -> list[Tool]:
    """Compiles each tool's grammar alone. Raises RequestError if one that fails is strict."""
    sources: dict[str, str] = {}
    errors: dict[str, str | None] = {}
    total_bytes = 0  # The tools share one limit, which bounds the work on all of them.
    for tool in tools:
        if tool.is_constrained:
            writer = GrammarWriter(model.tokenizer.tag_ids, total_bytes)
            try:
                sources[tool.name] = _salted(writer.source(writer.calls([tool], is_parallel=False)), cache_salt)
            except UnenforceableError as error:
                errors[tool.name] = str(error)
            total_bytes = writer.size_bytes
    errors |= zip(sources, validation.compile_errors(*sources.values()), strict=True)
    for tool in tools:
        if tool.is_strict and errors[tool.name]:
            message = f"Among tools, the schema of {tool.name!r} is strict and can't be enforced: {errors[tool.name]}."
            raise RequestError(message, param="tools")
    return [replace(tool, is_constrained=False) if errors.get(tool.name) else tool for tool in tools]


def _without_failing_keywords(schemas: list[Json], cache_salt: bytes) -> list[Json]:
    """Each without the keywords that llguidance fails on even when it is lenient, such as a pattern with a lookahead.

    Only llguidance knows which those are, so each distinct keyword and value is compiled alone, as a probe. A schema
    that has none of them is returned as the same object.
    """
    probes_by_schema = [_probes_for(schema) for schema in schemas]
    failing = _failing_probes(set[str]().union(*probes_by_schema), cache_salt)

    def compiles(keyword: str, value: Any) -> bool:
        return _probe(keyword, value) not in failing

    return [
        SchemaDocument(schema).standalone(schema, keep=compiles) if probes & failing else schema
        for schema, probes in zip(schemas, probes_by_schema, strict=True)
    ]


def _probe(keyword: str, value: Any) -> str:
    """A schema of this one keyword, as JSON."""
    return json.dumps({keyword: value})


def _probes_for(schema: Json) -> set[str]:
    probes = set()

    def record(keyword: str, value: Any) -> bool:
        if not _is_sure_to_compile(keyword, value):
            probes.add(_probe(keyword, value))
        return True

    SchemaDocument(schema).standalone(schema, keep=record)
    return probes


def _is_sure_to_compile(keyword: str, value: Any) -> bool:
    """True for most of a usual schema."""
    if keyword in ("required", "enum"):
        return isinstance(value, list) and set(map(type, value)) == {str}
    return keyword.startswith(("min", "max")) and type(value) is int and 0 <= value < 2**16


def _failing_probes(probes: set[str], cache_salt: bytes) -> set[str]:
    if not probes:
        return set()
    # Patterns fail most often, so they are the last to be left out if there are too many probes.
    patterns_first = sorted(probes, key=lambda probe: (not probe.startswith('{"pattern'), len(probe), probe))
    # They are also compiled last, since a probe that kills the compiler makes all after it fail.
    chosen = list(reversed(patterns_first[:_MAX_PROBED_KEYWORDS]))
    sources = [_salted(f"start: {json_expression(json.loads(probe), is_lenient=True)}", cache_salt) for probe in chosen]
    return {probe for probe, error in zip(chosen, validation.compile_errors(*sources), strict=True) if error}
