"""Anthropic's /v1/messages: the reply."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic_core import from_json

from glm_ray.api.generation import Generation
from glm_ray.api.json_text import Json
from glm_ray.api.protocols.block_reply import Block, BlockReply
from glm_ray.api.protocols.reply import error_type, named_event
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import PromptTooLongError, RequestError


class _DeltaFormat(NamedTuple):
    type: str
    text_key: str


_DELTA_FORMATS = {
    "reasoning": _DeltaFormat("thinking_delta", "thinking"),
    "text": _DeltaFormat("text_delta", "text"),
    "call": _DeltaFormat("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def error_body(error: RequestError) -> Json:
    kind = error_type(error, {413: "request_too_large", 500: "api_error", 503: "overloaded_error"})
    message = str(error)
    if isinstance(error, PromptTooLongError):  # Claude Code sizes its compaction from these words.
        max_tokens = min(error.max_model_len, error.prompt_tokens - 1)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {max_tokens} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _content_block(block: Block, is_whole: bool) -> Json:
    """A signature proves nothing here, but clients send back only thinking that has one."""
    text = block.text if is_whole else ""
    if block.kind == "call":
        arguments = from_json(text or "{}", allow_partial=True)  # This leaves out a value that was cut off.
        return {"type": "tool_use", "id": block.id, "name": block.tool_name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": block.id if is_whole else ""}
    return {"type": "text", "text": text}


class MessagesReply(BlockReply):
    block_id_prefixes = {"reasoning": "sig", "text": "text", "call": "toolu"}

    def __init__(self, generation: Generation, model: ServedModel, max_tokens: int | None) -> None:
        super().__init__(generation, model, is_prefill_only=max_tokens == 0)
        self._is_limited_by_context = generation.choices[0].max_tokens < (max_tokens or 0)

    def body(self) -> Json:
        header = {"id": self.generation.id, "type": "message", "role": "assistant", "model": self.model.name}
        content = [_content_block(block, is_whole=True) for block in self.blocks]
        return header | {"content": content} | self._stop_fields() | {"usage": self._usage_fields()}

    def start_events(self) -> Iterator[Json]:
        message = self.body()
        message["usage"]["output_tokens"] = 0
        yield {"type": "message_start", "message": message}

    def block_start_events(self, block: Block) -> Iterator[Json]:
        yield self._block_event("start", content_block=_content_block(block, is_whole=False))

    def block_delta_events(self, block: Block, text: str) -> Iterator[Json]:
        delta_type, text_key = _DELTA_FORMATS[block.kind]
        yield self._block_event("delta", delta={"type": delta_type, text_key: text})

    def block_stop_events(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": block.id})
        yield self._block_event("stop")

    def keep_alive_event(self) -> bytes:
        return self.encode_events([{"type": "ping"}])

    def final_events(self) -> bytes:
        """These repeat all of the usage: a stream that had to wait began before its cached tokens were known."""
        delta = {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage_fields()}
        return self.encode_events([delta, {"type": "message_stop"}])

    def error_events(self, error: RequestError) -> bytes:
        return named_event(error_body(error))

    def _block_event(self, phase: str, **fields: Json) -> Json:
        return {"type": f"content_block_{phase}", "index": len(self.blocks) - 1} | fields

    def _stop_fields(self) -> Json:
        reason = _STOP_REASONS.get(self.last_piece.finish_reason or "")
        if reason == "max_tokens" and self._is_limited_by_context:
            reason = "model_context_window_exceeded"
        stop_string = self.last_piece.stop_string if reason == "end_turn" else None
        return {"stop_reason": "stop_sequence" if stop_string else reason, "stop_sequence": stop_string}

    def _usage_fields(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
        }
