"""Which types an argument may have, by all that its tool's schema says, and by the arguments before it.

GLM writes strings without quotes, so only the schema can tell whether `123` is a number or a string.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from glm_ray.api.grammars.schemas import ALL_TYPES, SchemaDocument, keywords_of, listed_values, members
from glm_ray.api.json_text import Json

EarlierArguments = dict[str, list[Any]]  # by key, each value that its text may stand for

# The schema is read for one argument between two tokens of every other stream, so the work is bounded.
_MAX_PARTS = 1024
_LISTED_VALUES_PER_PART = 256  # Searching so many values of an `enum` counts as reading one part.
_MAX_DEPTH = 64


class ArgumentType(NamedTuple):
    types: frozenset[str]
    allows_any_string: bool  # and not only those that an `enum` or a `const` lists
    enums: tuple[list[Any], ...] = ()  # A text that is among these is a string, whatever else it looks like.


class _TypeInfo(NamedTuple):
    """What one part of the schema says of the argument. A part that says nothing has None instead."""

    types: frozenset[str]
    allows_any_string: bool
    is_certain: bool  # If not, it holds only in some branches of the schema.


_ReadKeywords = Callable[[Json, int], _TypeInfo | None]  # from a part's own keywords, given its depth


def _uncertain(info: _TypeInfo | None) -> _TypeInfo | None:
    return info._replace(is_certain=False) if info else None


def _union(branches: Iterable[_TypeInfo | None]) -> _TypeInfo | None:
    """For branches of which any may hold."""
    all_branches = list(branches)
    infos = [info for info in all_branches if info]
    if not infos:
        return None
    return _TypeInfo(
        types=frozenset[str]().union(*(info.types for info in infos)),
        allows_any_string=any(info.allows_any_string for info in infos),
        is_certain=all(info and info.is_certain for info in all_branches),
    )


def _intersection(parts: list[_TypeInfo | None]) -> _TypeInfo | None:
    """For parts that all hold. If none is certain, or they contradict each other, any of their types will do."""
    infos = [info for info in parts if info]
    certain = [info for info in infos if info.is_certain]
    types = ALL_TYPES.intersection(*(info.types for info in certain))
    if not certain or not types:
        return _union(infos)
    return _TypeInfo(types, all(info.allows_any_string for info in certain), is_certain=True)


class _TypeFinder:
    """Walks the schema on two levels in the same way: the object that holds the key, and then the key's value."""

    def __init__(self, document: SchemaDocument, key: str, earlier: EarlierArguments) -> None:
        self._document = document
        self._key = key
        self._earlier = earlier
        self._enums: list[list[Any]] = []
        self._results: dict[tuple[_ReadKeywords, int], _TypeInfo | None] = {}  # by level, and by a part's id
        self._num_parts_left = _MAX_PARTS

    def find(self) -> ArgumentType:
        info = self._walk(self._read_object, self._document.root, depth=0)
        if info is None:
            return ArgumentType(ALL_TYPES, True, tuple(self._enums))
        return ArgumentType(info.types, info.allows_any_string, tuple(self._enums))

    def _read_object(self, schema: Json, depth: int) -> _TypeInfo | None:
        """A client's patterns are never run here, so for a key that isn't named, any of them may apply."""
        properties = members(schema, "properties")
        if self._key in properties:
            return self._walk(self._read_value, properties[self._key], depth)
        by_pattern = self._within_budget(members(schema, "patternProperties").values())
        candidates = [schema.get("additionalProperties"), *by_pattern]
        return _uncertain(_union(self._walk(self._read_value, part, depth) for part in candidates))

    def _read_value(self, schema: Json, _depth: int) -> _TypeInfo | None:
        types, listed = self._document.types_of(schema), listed_values(schema)
        if listed:
            self._enums.append(listed)
        if not types or types == ALL_TYPES:
            return None
        return _TypeInfo(types, allows_any_string="string" in types and not listed, is_certain=True)

    def _walk(self, read: _ReadKeywords, schema: Any, depth: int) -> _TypeInfo | None:
        """Combines what `read` finds in a schema, and in all the parts that apply to the same value."""
        self._num_parts_left -= 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._num_parts_left < 0:
            return None
        if (read, id(schema)) in self._results:
            return self._results[read, id(schema)]
        self._results[read, id(schema)] = None  # A reference back to this part adds nothing.

        def info_of(part: Any) -> _TypeInfo | None:
            return self._walk(read, part, depth + 1)

        infos = [read(schema, depth + 1), *map(info_of, self._branches(schema, "allOf"))]
        if "$ref" in schema:
            infos.append(info_of(self._document.resolve(schema)))
        for combinator in ("anyOf", "oneOf"):
            branches = self._branches(schema, combinator)
            possible = [branch for branch in branches if all(self._match_earlier_arguments(branch))]
            infos.append(_union(map(info_of, possible or branches)))
        if "if" in schema:
            infos.append(_union(info_of(schema.get(outcome)) for outcome in self._possible_outcomes(schema["if"])))
        for keyword in ("dependentSchemas", "dependencies"):
            infos += [_uncertain(info_of(part)) for part in self._within_budget(members(schema, keyword).values())]

        info = _intersection(infos)
        if info and schema.get("nullable") and read == self._read_value:
            info = info._replace(types=info.types | {"null"})
        self._results[read, id(schema)] = info
        return info

    def _within_budget(self, parts: Iterable[Any]) -> list[Any]:
        return list(islice(parts, max(0, self._num_parts_left)))

    def _branches(self, schema: Json, combinator: str) -> list[Any]:
        branches = schema.get(combinator)
        return self._within_budget(branches) if isinstance(branches, list) else []

    def _dereferenced(self, schema: Any) -> Json:
        target = self._document.resolve(schema)
        if isinstance(target, dict):
            return target
        return schema if isinstance(schema, dict) else {}

    def _match_earlier_arguments(self, schema: Any) -> list[bool]:
        """For each earlier argument whose values this object's schema lists, whether it is among them."""
        properties = members(self._dereferenced(schema), "properties")
        enums = {}
        for key in self._earlier:
            if key in properties and (listed := listed_values(self._dereferenced(properties[key]))):
                enums[key] = listed
                self._num_parts_left -= len(listed) // _LISTED_VALUES_PER_PART
        if self._num_parts_left < 0:
            return []
        return [any(value in listed for value in self._earlier[key]) for key, listed in enums.items()]

    def _possible_outcomes(self, condition: Any) -> list[str]:
        matches = self._match_earlier_arguments(condition)
        if not all(matches):
            return ["else"]
        # The condition is sure to hold only if those matches are all that it demands.
        keywords = keywords_of(self._dereferenced(condition))
        has_only_properties = keywords.keys() <= {"type", "properties", "required"}
        if matches and has_only_properties and len(matches) == len(members(keywords, "properties")):
            return ["then"]
        return ["then", "else"]


def argument_type(document: SchemaDocument, key: str, earlier: EarlierArguments) -> ArgumentType:
    return _TypeFinder(document, key, earlier).find()
