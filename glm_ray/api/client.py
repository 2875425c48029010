"""An ingress's side of a request: get a reservation, submit, receive tokens, and give everything back."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from glm_ray.errors import RequestError
from glm_ray.messages import (
    Abort,
    Capacity,
    Failed,
    Grant,
    Hello,
    Message,
    PeerLost,
    Refusal,
    Request,
    Reserve,
    Submit,
    Token,
    Unreserve,
)
from glm_ray.settings import Role
from glm_ray.transport import Send


class TokenStream:
    def __init__(self, request: Request, admission: str) -> None:
        self.request, self.admission = request, admission
        self.granted = False
        self.replicas: dict[Role, str] = {}  # those that still hold something for it
        self._num_received = 0
        self._unread: list[Token] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    async def read(self) -> list[Token]:
        """All tokens since the last read, at least one. A slow reader gets fewer and larger batches."""
        while not self._unread:
            await self.wait()
        tokens, self._unread = self._unread, []
        return tokens

    async def wait(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()

    def grant(self, replicas: dict[Role, str]) -> None:
        self.granted, self.replicas = True, replicas
        self._changed.set()

    def put(self, token: Token) -> None:
        if token.index == self._num_received and not self._error:  # both replicas send the first one
            self._num_received += 1
            self._unread.append(token)
            self._changed.set()

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._changed.set()


class EngineClient:
    def __init__(self, send: Send) -> None:
        self.admission: str | None = None
        self.max_model_len: int | None = None  # None while nothing can be generated
        self._send = send
        self._streams: dict[str, TokenStream] = {}

    def connect(self, admission: str) -> None:
        self.admission = admission
        self._send(admission, Hello())

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[TokenStream]:
        """Enters once the request is admitted. However it is left, all that the request held is freed."""
        if self.admission is None:
            raise RequestError("The model is not ready: Admission is starting.", 503)
        stream = self._streams[request.id] = TokenStream(request, self.admission)
        try:
            self._send(stream.admission, Reserve(request.id, len(request.prompt), request.max_tokens))
            while not stream.granted:
                await stream.wait()
            yield stream
        finally:
            del self._streams[request.id]
            for replica in stream.replicas.values():
                self._send(replica, Abort(request.id))
            self._send(stream.admission, Unreserve(request.id))

    def handle(self, sender: str, message: Message) -> None:
        if isinstance(message, Token | Grant | Refusal | Failed):
            if stream := self._streams.get(message.request_id):
                self._update(stream, sender, message)
            elif isinstance(message, Token) and not message.finish_reason:
                self._send(sender, Abort(message.request_id))  # the first Abort overtook the hand-over
        elif isinstance(message, Capacity):
            self.max_model_len = message.max_model_len
        elif isinstance(message, PeerLost):
            self._lose(sender)

    def _update(self, stream: TokenStream, sender: str, message: Token | Grant | Refusal | Failed) -> None:
        match message:
            case Token():
                stream.put(message)
                if message.finish_reason:
                    stream.replicas = {}
                elif "prefill" in stream.replicas and sender == stream.replicas.get("decode"):
                    del stream.replicas["prefill"]
                    self._send(stream.admission, Unreserve(message.request_id, only_prefill=True))
            case Grant(_, addresses):
                stream.grant(addresses)
                if "prefill" in addresses:
                    if "decode" in addresses:  # it could die after the hand-over, and before its first word
                        self._send(addresses["decode"], Hello())
                    self._send(addresses["prefill"], Submit(stream.request, addresses.get("decode")))
                else:
                    self._send(addresses["decode"], Submit(stream.request))
            case Refusal(_, status, reason):
                stream.fail(RequestError(reason, status))
            case Failed(_, reason):
                stream.fail(_interrupted(reason))

    def _lose(self, peer: str) -> None:
        if peer == self.admission:
            self.admission = self.max_model_len = None
        for stream in self._streams.values():
            if peer == stream.admission and not stream.granted:
                stream.fail(_interrupted("Admission died while it was queued"))
            for role, replica in stream.replicas.items():
                if replica == peer:
                    stream.fail(_interrupted(f"its {role} replica died"))


def _interrupted(reason: str) -> RequestError:
    return RequestError(f"The request could not be completed, because {reason}. It is safe to retry.", 503)
