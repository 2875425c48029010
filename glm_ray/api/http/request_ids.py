"""The id by which a request is followed, from its headers to its reply, its log line and its trace.

Serve makes up an `X-Request-Id` for a request that has none, and puts that header in every reply, where OpenAI's SDK
reads it. Anthropic's reads `request-id`, which is added here.
"""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

REPLY_HEADER = "request-id"
_USABLE_ID = re.compile(r"[!-~]{1,128}")
_REQUEST_ID = "glm_ray.request_id"  # in a request's ASGI scope


def request_id_of(scope: Scope) -> str:
    """Callers may repeat an id, so nothing in the engine goes by it."""
    if _REQUEST_ID not in scope:
        sent = Headers(scope=scope).get("x-request-id", "")
        scope[_REQUEST_ID] = sent if _USABLE_ID.fullmatch(sent) else secrets.token_hex(16)
    return scope[_REQUEST_ID]


def with_request_ids(app: ASGIApp) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REPLY_HEADER] = request_id_of(scope)
            await send(message)

        await app(scope, receive, send_with_id)

    return call
