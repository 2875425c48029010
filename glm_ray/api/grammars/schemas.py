"""Reads a client's JSON schema, which may be malformed anywhere: its keywords, references and alternatives."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

Json = dict[str, Any]
Keep = Callable[[str, Any], bool]  # whether to keep a keyword with this value

_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPE_NAMES |= {list: "array", dict: "object"}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
_CAPITAL_TYPES = {name.upper(): name for name in ALL_TYPES}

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
_MAX_ALTERNATIVES = 4096
_MAX_PLACED_PARTS = 2**14  # that are searched for ids and anchors, from the top down, while other streams wait
_MAX_ADDRESS_CHARACTERS = 256
_UNSHARED = {"enum", "const", *_UNIONS}  # too costly to repeat in every branch of a union


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def keywords_of(schema: Any) -> Json:
    """In their order, which orders an answer's keys. A very wide schema's are sorted, so its width takes no time."""
    if not isinstance(schema, dict):
        return {}
    keys = schema if len(schema) < len(KEYWORDS) else sorted(KEYWORDS)
    return {key: schema[key] for key in keys if key in KEYWORDS and key in schema}


def members(schema: Json, keyword: str) -> Json:
    own = schema.get(keyword)
    return own if isinstance(own, dict) else {}


def listed_values(schema: Json) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def _declared_types(schema: Json) -> list[Any]:
    """In lower case: Gemini's clients write capitals."""
    declared = schema.get("type")
    names = declared[: 2 * len(ALL_TYPES)] if isinstance(declared, list) else [declared]
    return [_CAPITAL_TYPES.get(name, name) if isinstance(name, str) else name for name in names]


def types_of(schema: Json) -> frozenset[str]:
    """By its own keywords, whatever its references and unions add."""
    if (listed := listed_values(schema)) is not None:
        return frozenset(_TYPE_NAMES[own] for own in set(map(type, listed)))
    declared = _declared_types(schema)
    names = {name for name in ALL_TYPES if name in declared}
    if not names:
        names = {"object"} if "properties" in schema else {"array"} if "items" in schema else set(ALL_TYPES)
    if "number" in names:
        names.add("integer")
    if schema.get("nullable"):
        names.add("null")
    return frozenset(names)


def _parts_of(schema: Json) -> Iterator[Any]:
    for keyword in ("$defs", "definitions"):
        yield from members(schema, keyword).values()
    for keyword, value in keywords_of(schema).items():
        if keyword in _WITH_NAMED:
            yield from members(schema, keyword).values()
        elif keyword in _WITH_LIST and isinstance(value, list):
            yield from value
        elif keyword in _WITH_ONE:
            yield value


def _joined(base: str, address: str) -> str:
    """A long or malformed address is only compared, as it stands."""
    try:
        return urljoin(base, address) if max(len(base), len(address)) <= _MAX_ADDRESS_CHARACTERS else address or base
    except ValueError:
        return address or base


def _pointed_at(target: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target if isinstance(target, dict | bool) else None


class _Places(NamedTuple):
    bases: dict[int, str]  # by a part's id, the address from which its references start
    named: dict[tuple[str, str], Json]  # by address and anchor, which may be empty


class _Link(NamedTuple):
    """A reference that has been resolved."""

    target: Json | bool


class SchemaDocument:
    """A whole schema, which its parts refer to."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self.parts_read = 0  # for alternatives, so far
        self._targets: dict[tuple[str, str], Any] = {}
        self._types: dict[int, frozenset[str]] = {}

    def referred(self, part: Any) -> Any:
        """What its `$ref` names, or None unless that is within this document."""
        if not isinstance(part, dict) or not isinstance(reference := part.get("$ref"), str):
            return None
        # Many schemas have an `$id` on every part, and yet mean their references to start from the top,
        # or repeat a relative `$id` as it stands.
        for base in (self.base_of(part), self.base_of(self.root), ""):
            if (base, reference) not in self._targets:
                self._targets[base, reference] = self._find(base, reference)
            if (target := self._targets[base, reference]) is not None:
                return target
        return None

    def base_of(self, part: Any) -> str:
        bases = self._places.bases
        return bases.get(id(part), bases[id(self.root)])

    def types_of(self, part: Json) -> frozenset[str]:
        if id(part) not in self._types:
            self._types[id(part)] = types_of(part)
        return self._types[id(part)]

    def alternatives(self, schema: Any) -> Iterator[Json]:
        """The schemas that a value may follow, without references, unions or annotations at their top.

        The key `more` marks one that asks for less than the schema does.
        """
        stack, followed, made = [self._linked(schema)], set(), 0
        while stack:
            own = stack.pop()
            self.parts_read += 1
            union = next((key for key in _UNIONS if isinstance(own.get(key), list)), None)
            if is_link := isinstance(own.get("$ref"), _Link):
                target = own.pop("$ref").target
                parts = [] if id(target) in followed else [target]
                followed.add(id(target))
            elif union:
                parts = own.pop(union)
            else:
                yield own
                continue
            if (made := made + len(parts)) > _MAX_ALTERNATIVES:
                yield {"more": True}
                return
            parts = list(map(self._linked, parts))
            if not is_link and union == "allOf" and len(parts) != 1:
                parts = [{key: value for part in parts for key, value in part.items()}]
                own["more"] = True
            shared = {key: value for key, value in own.items() if key not in _UNSHARED or len(parts) == 1}
            for part in reversed(parts):
                is_less = len(shared) < len(own) or any(part[key] != shared[key] for key in part.keys() & shared)
                stack.append(part | shared | ({"more": True} if is_less else {}))

    def standalone(self, schema: Any, keep: Keep = lambda *_: True) -> Json:
        """A copy without annotations, which has all that it refers to in its own `$defs`."""
        return _Copier(self, keep).standalone(schema if isinstance(schema, dict) else {"allOf": [schema]})

    def _linked(self, part: Any) -> Json:
        """Its keywords, which then mean the same wherever they are merged."""
        target = self.referred(part)
        return keywords_of(part) | ({} if target is None else {"$ref": _Link(target)})

    @cached_property
    def _places(self) -> _Places:
        places, queue = _Places({}, {}), [(self.root, "")]
        for part, outer_base in queue:  # which grows meanwhile
            own_id = part.get("$id", part.get("id"))
            address, _, fragment = (own_id if isinstance(own_id, str) else "").partition("#")
            places.bases[id(part)] = base = _joined(outer_base, address)
            for anchor in ("", fragment, part.get("$anchor"), part.get("$dynamicAnchor")):
                if isinstance(anchor, str):
                    places.named.setdefault((base, anchor), part)
            inner = islice(_parts_of(part), _MAX_PLACED_PARTS - len(queue))
            queue += [(each, base) for each in inner if isinstance(each, dict)]
        return places

    def _find(self, base: str, reference: str) -> Any:
        address, _, fragment = reference.partition("#")
        anchor, pointer = ("", fragment) if fragment.startswith("/") else (fragment, "")
        return _pointed_at(self._places.named.get((_joined(base, address), anchor)), pointer)


class _Copier:
    """Copies each part once, however often it is referred to. `keep` is asked about all but well-formed structure."""

    def __init__(self, document: SchemaDocument, keep: Keep) -> None:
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
            self._copies[id(schema)] = self._copy_keywords(schema)
        return self._copies[id(schema)]

    def _copy_keywords(self, schema: Json) -> Json:
        own = keywords_of(schema)
        is_nullable = own.pop("nullable", False)  # OpenAPI's, which llguidance doesn't know
        if "type" in own:
            own["type"] = _declared_types(own)
        patterns = members(own, "patternProperties")
        if patterns and not self._keep("patternProperties", dict.fromkeys(patterns, True)):
            del own["patternProperties"]
            own.pop("additionalProperties", None)  # it would now hold for the keys that they matched
        copy: Json = {}
        for keyword, value in own.items():
            if keyword == "$ref" and (target := self._document.referred(schema)) is not None:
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
        return {"anyOf": [copy, {"type": "null"}]} if is_nullable else copy
