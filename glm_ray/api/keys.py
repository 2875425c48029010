"""API keys: where they come from, and the check in front of the routes."""

import hashlib
import hmac
import os
import time
from pathlib import Path

from starlette.datastructures import Headers

from glm_ray.errors import DeploymentError, RequestError
from glm_ray.log import logger
from glm_ray.settings import Settings

KEYS_VARIABLE = "GLM_RAY_API_KEY"
_REREAD_PERIOD_S = 1.0


def _digest(key: bytes) -> bytes:
    """Of one length, so that the time of a comparison doesn't even tell a key's."""
    return hashlib.sha256(key).digest()


def read_keys(path: Path) -> list[bytes]:
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise DeploymentError(f"api_key_file: can't read {path}: {error.strerror}. Every host needs it.") from None
    if keys := [key for line in lines if (key := line.strip()) and not key.startswith(b"#")]:
        return keys
    raise DeploymentError(f"api_key_file: {path} holds no key. Write one on each line.")


class ApiKeys:
    """A source that is named and empty stops the start: a secret that failed to arrive must not open the server."""

    def __init__(self, settings: Settings) -> None:
        listed = os.environb.get(KEYS_VARIABLE.encode())
        self._fixed = [_digest(key) for part in (listed or b"").split(b",") if (key := part.strip())]
        if listed is not None and not self._fixed:
            raise DeploymentError(f"{KEYS_VARIABLE} is set, and holds no key. Put in one, or unset it.")
        self._path = Path(settings.api_key_file) if settings.api_key_file else None
        self._from_file = list(map(_digest, read_keys(self._path))) if self._path else []
        self._read_at_s, self._is_unreadable = time.monotonic(), False
        if settings.require_api_key and not self.are_set:
            raise DeploymentError(
                f"require_api_key is set, but there is no api_key_file, and Ray's processes have no {KEYS_VARIABLE}."
            )

    @property
    def are_set(self) -> bool:
        return bool(self._fixed or self._path)

    def check(self, headers: Headers) -> None:
        if not self.are_set:
            return
        self._reread()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.strip().encode("latin-1")) for key in offered]
        if not sum(hmac.compare_digest(digest, own) for digest in digests for own in self._fixed + self._from_file):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise RequestError(message, 401, code="invalid_api_key")

    def _reread(self) -> None:
        """So that keys can change without a restart, which would load the model again."""
        if self._path and time.monotonic() - self._read_at_s > _REREAD_PERIOD_S:
            self._read_at_s = time.monotonic()
            try:
                self._from_file, self._is_unreadable = list(map(_digest, read_keys(self._path))), False
            except DeploymentError as error:
                if not self._is_unreadable:
                    logger.warning("%s Until then its previous keys stay.", error)
                self._is_unreadable = True
