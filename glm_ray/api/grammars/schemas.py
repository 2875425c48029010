"""Reads a client's JSON schema, which may be malformed anywhere: its keywords, references and alternatives.

A part of a schema is the schema itself, or any schema within it.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from glm_ray.api.json_text import Json

KeywordFilter = Callable[[str, Any], bool]  # whether to keep a keyword with this value

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
_TYPES_BY_UPPER_CASE = {name.upper(): name for name in ALL_TYPES}

# The keywords that say which values are valid, by what their own value is. Any other key is an annotation.
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_WITH_SCHEMA_LIST = {*_COMBINATORS, "prefixItems", "items"}
_WITH_ONE_SCHEMA = {"items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"}
_WITH_ONE_SCHEMA |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas"}
_WITH_DATA = {"type", "nullable", "enum", "const", "minLength", "maxLength", "pattern", "format", "multipleOf"}
_WITH_DATA |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "$ref", "$dynamicRef", "$recursiveRef"}
_WITH_DATA |= {"minItems", "maxItems", "uniqueItems", "minContains", "maxContains"}
_WITH_DATA |= {"required", "dependentRequired", "dependencies", "minProperties", "maxProperties"}
KEYWORDS = frozenset(_WITH_SCHEMA_LIST | _WITH_ONE_SCHEMA | _WITH_NAMED_SCHEMAS | _WITH_DATA)
_TOO_COSTLY_TO_REPEAT = {"enum", "const", *_COMBINATORS}  # in every branch of a combinator
_INEXACT = "inexact"  # It is no keyword, so a check for known keywords fails on an alternative that has it.

# These bound the time for which one schema can hold up other streams.
_MAX_ALTERNATIVES = 4096
_MAX_INDEXED_PARTS = 2**14  # that are searched for ids and anchors, from the top down
_MAX_URI_CHARACTERS = 256


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def keywords_of(schema: Any) -> Json:
    """The schema without its annotations, in its own order, which decides the order of an answer's keys."""
    if not isinstance(schema, dict):
        return {}
    if len(schema) < len(KEYWORDS):
        return {key: value for key, value in schema.items() if key in KEYWORDS}
    # A very wide schema loses its order, so that the time doesn't grow with its width.
    return {key: schema[key] for key in sorted(KEYWORDS) if key in schema}


def members(schema: Json, keyword: str) -> Json:
    """The keyword's value if that is an object, and else an empty one."""
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def listed_values(schema: Json) -> list[Any] | None:
    """Those of its `const` or `enum`."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def _declared_types(schema: Json) -> list[Any]:
    """In lower case, since Gemini's clients write capitals. A list too long to be meant is cut short."""
    declared = schema.get("type")
    names = declared[: 2 * len(ALL_TYPES)] if isinstance(declared, list) else [declared]
    return [_TYPES_BY_UPPER_CASE.get(name, name) if isinstance(name, str) else name for name in names]


def types_of(schema: Json) -> frozenset[str]:
    """The types that its own keywords allow, whatever its references and combinators add."""
    if (listed := listed_values(schema)) is not None:
        return frozenset(_TYPE_NAMES[python_type] for python_type in set(map(type, listed)))
    declared = _declared_types(schema)
    names = {name for name in ALL_TYPES if name in declared} or _implied_types(schema)
    if "number" in names:
        names.add("integer")
    if schema.get("nullable"):
        names.add("null")
    return frozenset(names)


def _implied_types(schema: Json) -> set[str]:
    if "properties" in schema:
        return {"object"}
    if "items" in schema:
        return {"array"}
    return set(ALL_TYPES)


def _direct_parts(schema: Json) -> Iterator[Any]:
    for keyword in ("$defs", "definitions"):
        yield from members(schema, keyword).values()
    for keyword, value in keywords_of(schema).items():
        if keyword in _WITH_NAMED_SCHEMAS:
            yield from members(schema, keyword).values()
        elif keyword in _WITH_SCHEMA_LIST and isinstance(value, list):
            yield from value
        elif keyword in _WITH_ONE_SCHEMA:
            yield value


def _join_uris(base_uri: str, uri: str) -> str:
    """A long or malformed URI is only compared, as it stands."""
    if max(len(base_uri), len(uri)) > _MAX_URI_CHARACTERS:
        return uri or base_uri
    try:
        return urljoin(base_uri, uri)
    except ValueError:
        return uri or base_uri


def _resolve_pointer(target: Any, pointer: str) -> Any:
    """The schema that a JSON pointer names within `target`, or None."""
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target if isinstance(target, dict | bool) else None


def _merged_with(shared: Json, branch: Json, has_lost_keywords: bool) -> Json:
    """Where both have a keyword, only one value can stay."""
    merged = branch | shared
    if has_lost_keywords or any(branch[key] != shared[key] for key in branch.keys() & shared):
        merged[_INEXACT] = True
    return merged


class _Index(NamedTuple):
    base_uris: dict[int, str]  # by a part's id, the URI from which its references start
    named_parts: dict[tuple[str, str], Json]  # by URI and anchor, which may be empty


class _ResolvedReference(NamedTuple):
    target: Json | bool


class SchemaDocument:
    """A whole schema, within which its parts' references are resolved."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self.num_parts_read = 0  # by `alternatives`, so far
        self._targets: dict[tuple[str, str], Any] = {}  # by base URI and reference
        self._types_by_id: dict[int, frozenset[str]] = {}

    def resolve(self, part: Any) -> Any:
        """What the part's `$ref` names, or None unless that is within this document."""
        if not isinstance(part, dict) or not isinstance(reference := part.get("$ref"), str):
            return None
        # The standard has only the first of these. But many schemas have an `$id` on every part and yet mean their
        # references to start from the top, and others repeat a relative `$id` as it stands.
        for base_uri in (self.base_uri_of(part), self.base_uri_of(self.root), ""):
            if (base_uri, reference) not in self._targets:
                self._targets[base_uri, reference] = self._find(base_uri, reference)
            if (target := self._targets[base_uri, reference]) is not None:
                return target
        return None

    def base_uri_of(self, part: Any) -> str:
        base_uris = self._index.base_uris
        return base_uris.get(id(part), base_uris[id(self.root)])

    def types_of(self, part: Json) -> frozenset[str]:
        if id(part) not in self._types_by_id:
            self._types_by_id[id(part)] = types_of(part)
        return self._types_by_id[id(part)]

    def alternatives(self, schema: Any) -> Iterator[Json]:
        """The schemas of which a value must satisfy one, with no references, combinators or annotations at their top.

        One that demands less than `schema` does has the key `inexact`.
        """
        stack = [self._keywords_with_target(schema)]
        visited_ids: set[int] = set()
        num_branches = 0
        while stack:
            part = stack.pop()
            self.num_parts_read += 1
            combinator = None
            if isinstance(part.get("$ref"), _ResolvedReference):
                target = part.pop("$ref").target
                branches = [] if id(target) in visited_ids else [target]
                visited_ids.add(id(target))
            elif combinator := next((key for key in _COMBINATORS if isinstance(part.get(key), list)), None):
                branches = part.pop(combinator)
            else:
                yield part
                continue

            num_branches += len(branches)
            if num_branches > _MAX_ALTERNATIVES:
                yield {_INEXACT: True}
                return
            branches = list(map(self._keywords_with_target, branches))
            if combinator == "allOf" and len(branches) != 1:
                branches = [{key: value for branch in branches for key, value in branch.items()}]
                part[_INEXACT] = True
            # What is left of the part holds in every branch.
            shared = part
            if len(branches) != 1:
                shared = {key: value for key, value in part.items() if key not in _TOO_COSTLY_TO_REPEAT}
            has_lost_keywords = len(shared) < len(part)
            stack += [_merged_with(shared, branch, has_lost_keywords) for branch in reversed(branches)]

    def standalone(self, schema: Any, keep: KeywordFilter = lambda *_: True) -> Json:
        """A copy of a part without annotations, which has all that it refers to in its own `$defs`."""
        return _Copier(self, keep).standalone(schema if isinstance(schema, dict) else {"allOf": [schema]})

    def _keywords_with_target(self, part: Any) -> Json:
        """With its reference resolved, so that it means the same in whichever part it is merged into."""
        keywords = keywords_of(part)
        if (target := self.resolve(part)) is not None:
            keywords["$ref"] = _ResolvedReference(target)
        return keywords

    @cached_property
    def _index(self) -> _Index:
        index = _Index({}, {})
        queue = [(self.root, "")]
        for part, outer_base_uri in queue:  # The queue grows meanwhile.
            declared_id = part.get("$id", part.get("id"))
            uri, _, fragment = (declared_id if isinstance(declared_id, str) else "").partition("#")
            base_uri = index.base_uris[id(part)] = _join_uris(outer_base_uri, uri)
            for anchor in ("", fragment, part.get("$anchor"), part.get("$dynamicAnchor")):
                if isinstance(anchor, str):
                    index.named_parts.setdefault((base_uri, anchor), part)
            inner_parts = islice(_direct_parts(part), _MAX_INDEXED_PARTS - len(queue))
            queue += [(inner, base_uri) for inner in inner_parts if isinstance(inner, dict)]
        return index

    def _find(self, base_uri: str, reference: str) -> Any:
        uri, _, fragment = reference.partition("#")
        anchor, pointer = ("", fragment) if fragment.startswith("/") else (fragment, "")
        return _resolve_pointer(self._index.named_parts.get((_join_uris(base_uri, uri), anchor)), pointer)


class _Copier:
    """Copies each part once, however often it is referred to.

    `keep` decides on every keyword but those that hold well-formed schemas, which are copied in their turn.
    """

    def __init__(self, document: SchemaDocument, keep: KeywordFilter) -> None:
        self._document = document
        self._keep = keep
        self._copies: dict[int, Json] = {}  # by the original's id
        self._definition_names: dict[int, str] = {}  # by the id of a reference's target
        self._targets: list[Any] = []

    def standalone(self, schema: Json) -> Json:
        top = self._copy(schema)
        target_copies = [self._copy(target) for target in self._targets]  # The list grows meanwhile.
        definitions = {}
        for name, copy in zip(self._definition_names.values(), target_copies, strict=True):
            if isinstance(copy, dict):
                # The same object may also lie within another copy. There it turns into a reference.
                definitions[name] = dict(copy)
                copy.clear()
                copy["$ref"] = f"#/$defs/{name}"
            else:
                definitions[name] = copy
        return top | {"$defs": definitions} if definitions else top

    def _copy(self, schema: Any) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):  # It is malformed, and `keep` is shown it in a place where a schema belongs.
            return schema if self._keep("allOf", [schema]) else {}
        if id(schema) not in self._copies:
            self._copies[id(schema)] = self._copy_keywords(schema)
        return self._copies[id(schema)]

    def _copy_keywords(self, schema: Json) -> Json:
        keywords = keywords_of(schema)
        is_nullable = keywords.pop("nullable", False)  # OpenAPI's, which llguidance doesn't know
        if "type" in keywords:
            keywords["type"] = _declared_types(keywords)
        patterns = members(keywords, "patternProperties")
        if patterns and not self._keep("patternProperties", dict.fromkeys(patterns, True)):
            del keywords["patternProperties"]
            keywords.pop("additionalProperties", None)  # It would now hold for the keys that the patterns matched.
        copy: Json = {}
        for keyword, value in keywords.items():
            if keyword == "$ref" and (target := self._document.resolve(schema)) is not None:
                copy[keyword] = f"#/$defs/{self._definition_name(target)}"
            elif keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
                copy[keyword] = {name: self._copy(part) for name, part in value.items()}
            elif keyword in _WITH_SCHEMA_LIST and isinstance(value, list) and value:
                copy[keyword] = list(map(self._copy, value))
            elif keyword in _WITH_ONE_SCHEMA and isinstance(value, dict | bool):
                copy[keyword] = self._copy(value)
            elif self._keep(keyword, value):
                copy[keyword] = value
        return {"anyOf": [copy, {"type": "null"}]} if is_nullable else copy

    def _definition_name(self, target: Any) -> str:
        if id(target) not in self._definition_names:
            self._definition_names[id(target)] = f"part-{len(self._definition_names)}"
            self._targets.append(target)
        return self._definition_names[id(target)]
