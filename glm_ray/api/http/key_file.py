"""The format of api_key_file: a key on each line, and after `#:` its name and its limits.

To a reader that wants only the keys, those fields are a comment. No message here quotes a line, which holds a key.
"""

import re
import socket
from pathlib import Path
from typing import NamedTuple, Self

from glm_ray.errors import DeploymentError

UNNAMED = "unnamed"
_COMMENT = re.compile(r"(^|\s)#.*")
_FIELDS = re.compile(r"\s#:\s*(\w+\s*=.*)")
_STRAY_FIELD = re.compile(r"\b(name|max_requests|best_priority)\s*=")
_NAME = re.compile(r"[\w.@+/-]{1,64}")
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_EXAMPLE = "KEY #: name=ci max_requests=8 best_priority=0"


class KeyTerms(NamedTuple):
    name: str = UNNAMED
    max_requests: int | None = None  # in flight in the whole deployment, with all keys of this name
    best_priority: int | None = None  # the lowest value that its requests get


class KeyFile(NamedTuple):
    keys: dict[bytes, KeyTerms]
    errors: dict[bytes, str]  # for the keys whose fields can't be read. They are not in `keys`
    warnings: list[str]

    def without_errors(self) -> Self:
        if self.errors:
            raise DeploymentError(next(iter(self.errors.values())))
        return self


def read_key_file(path: Path) -> KeyFile:
    """Raises only if the file gives no key at all."""
    file = KeyFile({}, {}, [])
    for number, line in enumerate(_read_text(path).splitlines(), 1):
        key = _COMMENT.sub("", line).strip().encode(errors="surrogateescape")
        place = f"api_key_file: line {number} of {path}"
        match = _FIELDS.search(line) if key else None
        fields = match[1] if match and _STRAY_FIELD.search(match[1]) else None  # `#: owner=bo` is only a comment
        if not fields and (key or line.lstrip().startswith("#:")) and (match or _STRAY_FIELD.search(line)):
            file.warnings.append(f"{place} sets no name or limit. Those follow a key and `#:`, as in `{_EXAMPLE}`.")
        if not key:
            continue
        try:
            terms = _parse_fields(fields, key) if fields else KeyTerms()
            if file.keys.setdefault(key, terms) != terms:
                raise ValueError("an earlier line has the same key, with other fields")
        except ValueError as error:
            file.errors[key] = f"{place}: {error}. A line is like `{_EXAMPLE}`."
    if not (file.keys or file.errors):
        raise DeploymentError(f"api_key_file: {path} holds no key. Write one on each line.")
    return file._replace(keys=_share_limits({key: terms for key, terms in file.keys.items() if key not in file.errors}))


def _share_limits(keys: dict[bytes, KeyTerms]) -> dict[bytes, KeyTerms]:
    """Every key of a name gets the lowest `max_requests` that any of them has."""
    lowest: dict[str, int] = {}
    for name, limit, _ in keys.values():
        if limit:
            lowest[name] = min(limit, lowest.get(name, limit))
    return {key: terms._replace(max_requests=lowest.get(terms.name)) for key, terms in keys.items()}


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise DeploymentError(
            f"api_key_file: can't read {path} on {socket.gethostname()}: {error.strerror}. Every host needs it."
        ) from None
    if "\0" in text:
        raise DeploymentError(f"api_key_file: {path} is not UTF-8 text. Save it as UTF-8.")
    return text


def _parse_fields(text: str, key: bytes) -> KeyTerms:
    values: dict[str, str] = {}
    for word in re.sub(r"\s*=\s*", "=", _COMMENT.sub("", text.replace("#:", " "))).replace(",", " ").split():
        field, _, value = word.partition("=")
        if field not in KeyTerms._fields:
            raise ValueError(f"the only fields are {', '.join(KeyTerms._fields)}, and a value has no spaces")
        if field in values:
            raise ValueError(f"{field} is given twice")
        values[field] = value.strip("\"'")
    name = values.get("name", "")
    if not _NAME.fullmatch(name) or name == UNNAMED:
        raise ValueError(f"it needs a name other than `{UNNAMED}`, of up to 64 letters, digits and any of `_.@+/-`")
    if name.encode() == key:
        raise ValueError("the name is logged, so it must not be the key")
    terms = KeyTerms(name, _integer(values, "max_requests"), _integer(values, "best_priority"))
    if terms.max_requests is not None and terms.max_requests < 1:
        raise ValueError("max_requests must be at least 1, or left out for no limit")
    return terms


def _integer(values: dict[str, str], field: str) -> int | None:
    if field not in values:
        return None
    if not _INTEGER.fullmatch(values[field]):
        raise ValueError(f"{field} must be a whole number")
    return int(values[field])
