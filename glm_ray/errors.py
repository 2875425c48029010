"""Errors whose message is meant for a person."""

from pydantic import ValidationError


class DeploymentError(Exception):
    """The settings, the checkpoint or the hardware rule out serving. The message says what would work."""


class RequestError(Exception):
    """One request can't be served. `status` is the HTTP status, and `param` the field at fault."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def describe(error: ValidationError, most: int = 3) -> str:
    """pydantic's findings on one line, without the input, which may be a whole prompt."""
    findings = []
    for finding in error.errors()[:most]:
        place = ".".join(str(part) for part in finding["loc"])
        reason = finding["msg"].removeprefix("Value error, ")
        if finding["type"] == "extra_forbidden":
            reason = "unknown key"
        findings.append(f"{place}: {reason}" if place else reason)
    return "; ".join(findings)
