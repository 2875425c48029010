"""Which types an argument may have, by all that its tool's schema says, and by the arguments before it."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from glm_ray.api.grammars.schemas import ALL_TYPES, Json, SchemaDocument, keywords_of, listed_values, members

EarlierArguments = dict[str, list[Any]]  # by key, each way to read its text

_MAX_PARTS = 1024  # that are read for one argument, which happens between two tokens of every other stream
_MAX_DEPTH = 64


class ArgumentType(NamedTuple):
    types: frozenset[str]
    has_any_string: bool  # and not only listed ones
    listed: tuple[list[Any], ...] = ()  # a string among these is a string, whatever else it looks like


class _TypeInfo(NamedTuple):
    """What a part of the schema says. None stands for nothing."""

    types: frozenset[str]
    has_any_string: bool
    is_binding: bool  # if not, it holds in only some branches


_Read = Callable[[Json, int], _TypeInfo | None]


def _hint(claim: _TypeInfo | None) -> _TypeInfo | None:
    return claim and claim._replace(is_binding=False)


def _either(branches: Iterable[_TypeInfo | None]) -> _TypeInfo | None:
    every = list(branches)
    if not (claims := [claim for claim in every if claim]):
        return None
    types = frozenset[str]().union(*(claim.types for claim in claims))
    is_binding = all(claim and claim.is_binding for claim in every)
    return _TypeInfo(types, any(claim.has_any_string for claim in claims), is_binding)


def _together(parts: list[_TypeInfo | None]) -> _TypeInfo | None:
    claims = [claim for claim in parts if claim]
    binding = [claim for claim in claims if claim.is_binding]
    if not binding or not (types := ALL_TYPES.intersection(*(claim.types for claim in binding))):
        return _either(claims)
    return _TypeInfo(types, all(claim.has_any_string for claim in binding), True)


class _Reader:
    def __init__(self, document: SchemaDocument, key: str, earlier: EarlierArguments) -> None:
        self.listed: list[list[Any]] = []
        self._document, self._key, self._earlier = document, key, earlier
        self._claims: dict[tuple[_Read, int], _TypeInfo | None] = {}
        self._parts_left = _MAX_PARTS

    def of_key(self, schema: Json, depth: int) -> _TypeInfo | None:
        """By an object's own keywords. A client's patterns are never run here, so any of them may apply."""
        if self._key in (properties := members(schema, "properties")):
            return self.composed(self._of_value, properties[self._key], depth)
        others = [schema.get("additionalProperties"), *self._some(members(schema, "patternProperties").values())]
        return _hint(_either(self.composed(self._of_value, part, depth) for part in others))

    def composed(self, read: _Read, schema: Any, depth: int) -> _TypeInfo | None:
        """`read` over a schema and all that applies to the same value."""
        self._parts_left -= 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._parts_left < 0:
            return None
        if (read, id(schema)) in self._claims:
            return self._claims[read, id(schema)]
        self._claims[read, id(schema)] = None  # for a reference back to it

        def claim_of(part: Any) -> _TypeInfo | None:
            return self.composed(read, part, depth + 1)

        claims = [read(schema, depth + 1), *map(claim_of, self._branches(schema, "allOf"))]
        if "$ref" in schema:
            claims.append(claim_of(self._document.referred(schema)))
        for union in ("anyOf", "oneOf"):
            branches = self._branches(schema, union)
            claims.append(_either(map(claim_of, [part for part in branches if self._may_hold(part)] or branches)))
        if "if" in schema:
            claims.append(_either(claim_of(schema.get(outcome)) for outcome in self._outcomes(schema["if"])))
        for keyword in ("dependentSchemas", "dependencies"):
            claims += [_hint(claim_of(part)) for part in self._some(members(schema, keyword).values())]
        if (claim := _together(claims)) and schema.get("nullable") and read == self._of_value:
            claim = claim._replace(types=claim.types | {"null"})
        self._claims[read, id(schema)] = claim
        return claim

    def _of_value(self, schema: Json, _depth: int) -> _TypeInfo | None:
        types, listed = self._document.types_of(schema), listed_values(schema)
        if listed:
            self.listed.append(listed)
        return _TypeInfo(types, "string" in types and not listed, True) if types and types != ALL_TYPES else None

    def _some(self, parts: Iterable[Any]) -> list[Any]:
        return list(islice(parts, max(0, self._parts_left)))

    def _branches(self, schema: Json, union: str) -> list[Any]:
        return self._some(schema[union]) if isinstance(schema.get(union), list) else []

    def _resolved(self, schema: Any) -> Json:
        return next((own for own in (self._document.referred(schema), schema) if isinstance(own, dict)), {})

    def _agreements(self, schema: Any) -> list[bool]:
        """For each earlier argument whose values this object's schema lists, whether it is among them."""
        properties = members(self._resolved(schema), "properties")
        lists = {key: listed_values(self._resolved(properties[key])) for key in self._earlier if key in properties}
        self._parts_left -= sum(len(listed) // 256 for listed in lists.values() if listed)
        if self._parts_left < 0:
            return []
        return [any(value in listed for value in self._earlier[key]) for key, listed in lists.items() if listed]

    def _may_hold(self, branch: Any) -> bool:
        return all(self._agreements(branch))

    def _outcomes(self, condition: Any) -> list[str]:
        agreements, own = self._agreements(condition), keywords_of(self._resolved(condition))
        if not all(agreements):
            return ["else"]
        asks_no_more = own.keys() <= {"type", "properties", "required"}
        is_met = agreements and asks_no_more and len(agreements) == len(members(own, "properties"))
        return ["then"] if is_met else ["then", "else"]


def argument_type(document: SchemaDocument, key: str, earlier: EarlierArguments) -> ArgumentType:
    reader = _Reader(document, key, earlier)
    claim = reader.composed(reader.of_key, document.root, 0) or _TypeInfo(ALL_TYPES, True, False)
    return ArgumentType(claim.types, claim.has_any_string, tuple(reader.listed))
