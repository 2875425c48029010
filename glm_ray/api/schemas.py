"""Reads a client's JSON schema, which may be malformed anywhere: its keywords, references and alternatives."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]
Keep = Callable[[str, Any], bool]  # whether to keep a keyword with this value

_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPE_NAMES |= {list: "array", dict: "object"}
ALL_TYPES = frozenset(_TYPE_NAMES.values())

# Keywords that say which values are valid. Any other key is an annotation, known or not.
_UNIONS = ("anyOf", "oneOf", "allOf")
_WITH_LIST = {*_UNIONS, "prefixItems", "items"}
_WITH_ONE = {"items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"}
_WITH_ONE |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_WITH_NAMED = {"properties", "patternProperties", "dependentSchemas"}
_PLAIN = {"type", "nullable", "enum", "const", "minLength", "maxLength", "pattern", "format", "multipleOf"}
_PLAIN |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "$ref", "$dynamicRef", "$recursiveRef"}
_PLAIN |= {"minItems", "maxItems", "uniqueItems", "minContains", "maxContains"}
_PLAIN |= {"required", "dependentRequired", "dependencies", "minProperties", "maxProperties"}
KEYWORDS = frozenset(_WITH_LIST | _WITH_ONE | _WITH_NAMED | _PLAIN)
_MOST_ALTERNATIVES = 4096
_UNSHARED = {"enum", "const", *_UNIONS}  # too costly to repeat in every branch of a union


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def keywords_of(schema: Any) -> Json:
    """In a fixed order, and in a time that doesn't depend on how many annotations there are."""
    if not isinstance(schema, dict):
        return {}
    found = KEYWORDS.intersection(schema) if len(schema) < len(KEYWORDS) else filter(schema.__contains__, KEYWORDS)
    return {keyword: schema[keyword] for keyword in sorted(found)}


def members(schema: Json, keyword: str) -> Json:
    own = schema.get(keyword)
    return own if isinstance(own, dict) else {}


def listed_values(schema: Json) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def types_of(schema: Json) -> frozenset[str]:
    """By its own keywords, whatever its references and unions add."""
    if (listed := listed_values(schema)) is not None:
        return frozenset(_TYPE_NAMES[own] for own in set(map(type, listed)))
    declared = schema.get("type")
    declared = declared[: 2 * len(ALL_TYPES)] if isinstance(declared, list) else [declared]
    names = {name for name in ALL_TYPES if name in declared}
    if not names:
        names = {"object"} if "properties" in schema else {"array"} if "items" in schema else set(ALL_TYPES)
    if "number" in names:
        names.add("integer")
    if schema.get("nullable"):
        names.add("null")
    return frozenset(names)


class Document:
    """A whole schema, which its parts refer to."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self.parts_read = 0  # for alternatives, so far
        self._targets: dict[str, Any] = {}
        self._types: dict[int, frozenset[str]] = {}

    def referred(self, reference: Any) -> Any:
        """None unless it is a pointer to something within this document."""
        if not isinstance(reference, str):
            return None
        if reference not in self._targets:
            self._targets[reference] = self._find(reference)
        return self._targets[reference]

    def types_of(self, part: Json) -> frozenset[str]:
        if id(part) not in self._types:
            self._types[id(part)] = types_of(part)
        return self._types[id(part)]

    def alternatives(self, schema: Any) -> Iterator[Json]:
        """The schemas that a value may follow, without references, unions or annotations at their top.

        The key `more` marks one that asks for less than the schema does.
        """
        stack, followed, made = [keywords_of(schema)], set(), 0
        while stack:
            own = stack.pop()
            self.parts_read += 1
            union = next((key for key in _UNIONS if isinstance(own.get(key), list)), None)
            if (target := self.referred(own.get("$ref"))) is not None:
                del own["$ref"]
                parts = [] if id(target) in followed else [target]
                followed.add(id(target))
            elif union:
                parts = own.pop(union)
            else:
                yield own
                continue
            if (made := made + len(parts)) > _MOST_ALTERNATIVES:
                yield {"more": True}
                return
            if target is None and union == "allOf" and len(parts) != 1:
                parts = [{key: value for part in parts for key, value in keywords_of(part).items()}]
                own["more"] = True
            shared = {key: value for key, value in own.items() if key not in _UNSHARED or len(parts) == 1}
            for part in map(keywords_of, reversed(parts)):
                is_less = len(shared) < len(own) or any(part[key] != shared[key] for key in part.keys() & shared)
                stack.append(part | shared | ({"more": True} if is_less else {}))

    def standalone(self, schema: Any, keep: Keep = lambda *_: True) -> Json:
        """A copy without annotations, which has all that it refers to in its own `$defs`."""
        return _Copier(self, keep).standalone(schema if isinstance(schema, dict) else {"allOf": [schema]})

    def _find(self, reference: str) -> Any:
        address, _, pointer = reference.partition("#")
        own_address = self.root.get("$id", self.root.get("id"))
        if (address and own_address not in (address, f"{address}#")) or pointer[:1] not in ("", "/"):
            return None
        target: Any = self.root
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        return target if isinstance(target, dict | bool) else None


class _Copier:
    """Copies each part once, however often it is referred to. `keep` is asked about all but well-formed structure."""

    def __init__(self, document: Document, keep: Keep) -> None:
        self._document, self._keep = document, keep
        self._copies: dict[int, Json] = {}  # by the original's id, as are the names
        self._names: dict[int, str] = {}
        self._targets: list[Any] = []

    def standalone(self, schema: Json) -> Json:
        top = self._copy(schema)
        copies = [self._copy(target) for target in self._targets]  # which grows meanwhile
        definitions = {}
        for name, copy in zip(self._names.values(), copies, strict=True):
            definitions[name] = copy
            if isinstance(copy, dict):  # it may also lie within another copy, which then only refers to it
                definitions[name] = dict(copy)
                copy.clear()
                copy["$ref"] = f"#/$defs/{name}"
        return top | {"$defs": definitions} if definitions else top

    def _copy(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) or self._keep("allOf", [schema]) else {}
        if id(schema) not in self._copies:
            self._copies[id(schema)] = self._copy_keywords(keywords_of(schema))
        return self._copies[id(schema)]

    def _copy_keywords(self, own: Json) -> Json:
        patterns = members(own, "patternProperties")
        if patterns and not self._keep("patternProperties", dict.fromkeys(patterns, True)):
            del own["patternProperties"]
            own.pop("additionalProperties", None)  # it would now hold for the keys that they matched
        copy: Json = {}
        for keyword, value in own.items():
            if keyword == "$ref" and (target := self._document.referred(value)) is not None:
                if id(target) not in self._names:
                    self._names[id(target)] = f"part-{len(self._names)}"
                    self._targets.append(target)
                copy[keyword] = f"#/$defs/{self._names[id(target)]}"
            elif keyword in _WITH_NAMED and isinstance(value, dict):
                copy[keyword] = {name: self._copy(part) for name, part in value.items()}
            elif keyword in _WITH_LIST and isinstance(value, list) and value:
                copy[keyword] = list(map(self._copy, value))
            elif keyword in _WITH_ONE and isinstance(value, dict | bool):
                copy[keyword] = self._copy(value)
            elif self._keep(keyword, value):
                copy[keyword] = value
        return copy
