"""Lets web pages of other origins call the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp


def with_cors(app: ASGIApp, allowed_origins: list[str]) -> ASGIApp:
    """It goes around the whole application: a preflight carries no API key, and a page must be able to read errors."""
    if not allowed_origins:
        return app
    return CORSMiddleware(
        app, allow_origins=allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["*"]
    )
