"""OpenAI's /v1/responses: the reply."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from glm_ray.api.chat.tools import Json
from glm_ray.api.generation import Generation
from glm_ray.api.json_text import as_object
from glm_ray.api.protocols.block_reply import Block, BlockReply
from glm_ray.api.protocols.openai.custom_tools import custom_input
from glm_ray.api.protocols.openai.responses_tools import SEARCH, Callee
from glm_ray.api.protocols.reply import error_body
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def _part(block: Block) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _STREAMS[block.kind], "text": block.text} | extras


class ResponsesReply(BlockReply):
    block_prefixes = {"reasoning": "rs", "text": "msg", "call": "fc"}

    def __init__(
        self, generation: Generation, model: ServedModel, callees: dict[str, Callee], echoed: Json, is_empty: bool
    ) -> None:
        """`callees` is by the name that the model knows."""
        super().__init__(generation, model, is_empty)
        self._callees, self._echoed, self._numbers = callees, echoed, count()

    def body(self) -> Json:
        reason, usage = self.last.finish_reason, self.usage()
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        return self._echoed | {
            "id": self.generation.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": "in_progress" if reason is None else "incomplete" if reason == "length" else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": list(map(self._item, self.blocks)) if reason else [],
            "previous_response_id": None,
            "store": False,
            "usage": counts if reason else None,
        }

    def stamped(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._numbers)}

    def began(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self.body()}
        yield {"type": "response.in_progress", "response": self.body()}

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": len(self.blocks) - 1, "item": item}
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        if self._callee(block).type == "function":
            yield self._about(block, f"{_STREAMS[block.kind]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        item, done = self._item(block), f"{_STREAMS[block.kind]}.done"
        if item["type"] == "custom_tool_call":
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "function_call":
            yield self._about(block, done, name=item["name"], arguments=block.text)
        elif block.kind != "call":
            yield self._about(block, done, text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": len(self.blocks) - 1, "item": item}

    def waiting(self) -> bytes:
        """An event and not a comment, since Codex times out on a lack of events."""
        return self.encoded([{"type": "response.in_progress", "response": self.body()}])

    def ending(self) -> bytes:
        body = self.body()
        return self.encoded([{"type": f"response.{body['status']}", "response": body}])

    def failure(self, error: RequestError) -> bytes:
        """Both ways of saying so: the SDKs raise on the first, and agents wait for the second."""
        fields = {"code": {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")}
        fields["message"] = str(error)
        failed = {"type": "response.failed", "response": self.body() | {"status": "failed", "error": fields}}
        return self.encoded([{"type": "error", "param": error.param} | fields | error_body(error), failed])

    def _about(self, block: Block, what: str, **fields: Any) -> Json:
        place: Json = {"item_id": block.id, "output_index": len(self.blocks) - 1}
        place |= {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{what}"} | place | fields | ({"logprobs": []} if "output_text" in what else {})

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name or "") or Callee(block.name or "")

    def _item(self, block: Block) -> Json:
        is_cut = block is self.blocks[-1] and self.last.finish_reason == "length"
        item = {"id": block.id, "status": "incomplete" if is_cut else "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        callee = self._callee(block)
        item["call_id"] = block.id.replace("fc", "call", 1)
        if callee.type == SEARCH:
            return item | {"type": "tool_search_call", "execution": "client", "arguments": as_object(block.text)}
        item |= {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
        if callee.type == "custom":
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}
