"""API keys: where they come from, when there must be one, and the check in front of the routes."""

import hashlib
import hmac
import ipaddress
import os
import socket
import time
from pathlib import Path
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope

from glm_ray.api.http.key_file import KeyFile, KeyTerms, read_key_file
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError, RequestError
from glm_ray.log import logger

KEYS_VARIABLE = "GLM_RAY_API_KEY"
_REREAD_PERIOD_S = 1.0
_CALLER = "glm_ray.caller"  # in a request's ASGI scope
_KEY_BYTES = 8  # of a digest: enough to tell keys apart


class Caller(NamedTuple):
    """What a request's API key decides. The defaults are for a request without one."""

    key: bytes = b""  # whose share of the deployment it uses
    cache_owner: bytes = b""  # the digest of its API key, if keys are kept apart
    name: str = ""
    max_requests: int | None = None
    best_priority: int | None = None

    def allowed_priority(self, asked: int) -> int:
        return asked if self.best_priority is None else max(asked, self.best_priority)


def note_caller(scope: Scope, key_digest: bytes, terms: KeyTerms, shares_cache: bool) -> None:
    scope[_CALLER] = Caller(key_digest[:_KEY_BYTES], b"" if shares_cache else key_digest, *terms)


def caller_of(scope: Scope) -> Caller:
    return scope.get(_CALLER, Caller())


def _digest(key: bytes) -> bytes:
    """Digests all have one length, so the time that a comparison takes doesn't even tell how long a key is."""
    return hashlib.sha256(key).digest()


def is_loopback(host: str) -> bool:
    """Whether a listener on `host` is out of other machines' reach. A name counts only if all its addresses are."""
    try:
        addresses = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses)


def _keys_in_environment() -> list[bytes]:
    variable = os.environb.get(KEYS_VARIABLE.encode())
    if variable is None:
        return []
    keys = [key.strip() for key in variable.split(b",") if key.strip()]
    if not keys:
        raise DeploymentError(f"{KEYS_VARIABLE} is set, and holds no key. Put in one, or unset it.")
    return keys


class ApiKeys:
    """The keys from the environment and from api_key_file.

    A source that is named and empty stops the start: a secret that failed to arrive must not open the server.
    """

    def __init__(self, settings: Settings, http_host: str | None = None) -> None:
        """`http_host` is where Serve listens for HTTP, or None if it doesn't."""
        self._from_environment = list(map(_digest, _keys_in_environment()))
        self._path = Path(settings.api_key_file) if settings.api_key_file else None
        self._from_file: dict[bytes, KeyTerms] = {}  # by digest
        self._warnings: list[str] = []  # about the file as it was last read
        if self._path:
            self._take_file(read_key_file(self._path).without_errors())
        self._read_at_s = time.monotonic()
        if self.are_set or settings.require_api_key is False:
            return
        if settings.require_api_key is True:
            raise missing_key_error("require_api_key is true", socket.gethostname())
        if http_host is not None and not is_loopback(http_host):
            raise missing_key_error(f"HTTP listens on {http_host!r}, beyond loopback", socket.gethostname())

    @property
    def are_set(self) -> bool:
        return bool(self._from_environment or self._path)

    @property
    def names(self) -> set[str]:
        return {self.terms(digest).name for digest in (*self._from_environment, *self._from_file)}

    def check(self, headers: Headers) -> bytes:
        """The SHA-256 of the accepted key (of two valid ones, `Authorization`'s), or b"" if no keys are set."""
        if not self.are_set:
            return b""
        self._reread()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer_key = token if scheme.lower() == "bearer" else ""
        for key in (bearer_key, headers.get("x-api-key", "")):
            digest = _digest(key.encode("latin-1").strip())
            # Every known key is compared, so that the time doesn't tell which one matched.
            matches = [hmac.compare_digest(digest, known) for known in (*self._from_environment, *self._from_file)]
            if any(matches):
                return digest
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise RequestError(message, 401, code="invalid_api_key")

    def terms(self, key_digest: bytes) -> KeyTerms:
        """Of a key that `check` has just accepted."""
        return self._from_file.get(key_digest, KeyTerms())

    def _reread(self) -> None:
        """Lets keys change without a restart, which would load the model again.

        A file with no keys is read again for each request: it may have been caught in the middle of being saved.
        """
        if not self._path or (self._from_file and time.monotonic() - self._read_at_s < _REREAD_PERIOD_S):
            return
        self._read_at_s = time.monotonic()
        try:
            self._take_file(read_key_file(self._path))
        except DeploymentError as error:
            if self._from_file:
                logger.warning("%s Its keys are revoked.", error)
            self._from_file = {}

    def _take_file(self, file: KeyFile) -> None:
        """A slip on one line neither shuts out the other keys nor frees that one from its limits."""
        kept = {digest: self._from_file[digest] for digest in map(_digest, file.errors) if digest in self._from_file}
        self._from_file = kept | {_digest(key): terms for key, terms in file.keys.items()}
        errors = [f"{error} For now its key stays as it was, or refused if new." for error in file.errors.values()]
        for warning in (warnings := file.warnings + errors):
            if warning not in self._warnings:
                logger.warning("%s", warning)
        self._warnings = warnings


def missing_key_error(reason: str, node: str) -> DeploymentError:
    return DeploymentError(
        f"{reason}, but there is no API key on {node}. Name an api_key_file in `args`, or set {KEYS_VARIABLE} in the "
        "application's runtime_env.env_vars, or in the environment of `ray start` on every node. On a cluster that is "
        "already running, setting it only for `serve run` has no effect. To serve without a key, write "
        "require_api_key: false."
    )
