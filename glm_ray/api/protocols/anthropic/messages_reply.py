"""Anthropic's /v1/messages: the reply."""

from collections.abc import Iterator

from pydantic_core import from_json

from glm_ray.api.chat.tools import Json
from glm_ray.api.generation import Generation
from glm_ray.api.protocols.block_reply import Block, BlockReply
from glm_ray.api.protocols.reply import error_type, named_event
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import PromptTooLongError, RequestError

_DELTAS = {"reasoning": ("thinking_delta", "thinking"), "text": ("text_delta", "text")}
_DELTAS |= {"call": ("input_json_delta", "partial_json")}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def error_body(error: RequestError) -> Json:
    kind = error_type(error, {413: "request_too_large", 500: "api_error", 503: "overloaded_error"})
    message = str(error)
    if isinstance(error, PromptTooLongError):  # Claude Code sizes its compaction from these words
        most = min(error.max_model_len, error.prompt_tokens - 1)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {most} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _content(block: Block, is_whole: bool) -> Json:
    """A signature proves nothing here, but clients send back only thinking that has one."""
    text = block.text if is_whole else ""
    if block.kind == "call":
        finished = from_json(text or "{}", allow_partial=True)  # without a value that was cut off
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": finished}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": block.id if is_whole else ""}
    return {"type": "text", "text": text}


class MessagesReply(BlockReply):
    block_prefixes = {"reasoning": "sig", "text": "text", "call": "toolu"}

    def __init__(self, generation: Generation, model: ServedModel, max_tokens: int | None) -> None:
        super().__init__(generation, model, is_empty=max_tokens == 0)
        self._is_clamped = generation.choices[0].max_tokens < (max_tokens or 0)

    def body(self) -> Json:
        header = {"id": self.generation.id, "type": "message", "role": "assistant", "model": self.model.name}
        content = [_content(block, is_whole=True) for block in self.blocks]
        return header | {"content": content} | self._stop() | {"usage": self._usage()}

    def began(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.body() | {"usage": self._usage() | {"output_tokens": 0}}}

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._about_block("start", content_block=_content(block, is_whole=False))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield self._about_block("delta", delta={"type": kind, key: text})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._about_block("delta", delta={"type": "signature_delta", "signature": block.id})
        yield self._about_block("stop")

    def waiting(self) -> bytes:
        return self.encoded([{"type": "ping"}])

    def ending(self) -> bytes:
        """All of the usage again: a stream that had to wait began before its cached tokens were known."""
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.encoded([delta, {"type": "message_stop"}])

    def failure(self, error: RequestError) -> bytes:
        return named_event(error_body(error))

    def _about_block(self, what: str, **fields: Json) -> Json:
        return {"type": f"content_block_{what}", "index": len(self.blocks) - 1} | fields

    def _stop(self) -> Json:
        reason = _STOP_REASONS.get(self.last.finish_reason or "")
        if reason == "max_tokens" and self._is_clamped:
            reason = "model_context_window_exceeded"
        found = self.last.stop_string if reason == "end_turn" else None
        return {"stop_reason": "stop_sequence" if found else reason, "stop_sequence": found}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
        }
