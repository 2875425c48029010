"""OpenAI's /v1/responses: the reply."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from glm_ray.api.chat.arguments import ArgumentsReader
from glm_ray.api.generation import Generation
from glm_ray.api.json_text import Json
from glm_ray.api.protocols.block_reply import Block, BlockReply
from glm_ray.api.protocols.openai.custom_tools import custom_input
from glm_ray.api.protocols.openai.responses_tools import TOOL_SEARCH, ClientTool
from glm_ray.api.protocols.reply import error_body, named_event
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_STATUSES = {None: "in_progress", "length": "incomplete"}  # by finish reason. With any other, it is completed
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


def _content_part(block: Block) -> Json:
    part: Json = {"type": _EVENT_NAMES[block.kind], "text": block.text}
    if block.kind == "text":
        part |= {"annotations": [], "logprobs": []}
    return part


class ResponsesReply(BlockReply):
    block_id_prefixes = {"reasoning": "rs", "text": "msg", "call": "fc"}

    def __init__(
        self,
        generation: Generation,
        model: ServedModel,
        client_tools: dict[str, ClientTool],
        echoed_fields: Json,
        is_prefill_only: bool,
    ) -> None:
        """`client_tools` is by the name that the model knows."""
        super().__init__(generation, model, is_prefill_only)
        self._client_tools = client_tools
        self._echoed_fields = echoed_fields
        self._sequence_numbers = count()

    def body(self) -> Json:
        reason, usage = self.last_piece.finish_reason, self.usage()
        usage_fields = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        return self._echoed_fields | {
            "id": self.generation.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": _STATUSES.get(reason, "completed"),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": list(map(self._output_item, self.blocks)) if reason else [],
            "previous_response_id": None,
            "store": False,
            "usage": usage_fields if reason else None,
        }

    def encode_event(self, event: Json) -> bytes:
        return named_event(event | {"sequence_number": next(self._sequence_numbers)})

    def start_events(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self.body()}
        yield {"type": "response.in_progress", "response": self.body()}

    def block_start_events(self, block: Block) -> Iterator[Json]:
        item = self._output_item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": len(self.blocks) - 1, "item": item}
        if block.kind != "call":
            yield self._block_event(block, "content_part.added", part=_content_part(block))

    def block_delta_events(self, block: Block, text: str) -> Iterator[Json]:
        """Other tools' calls are sent once they are whole, since their input has to be parsed out of the arguments."""
        if block.kind != "call" or self._client_tool(block).type == "function":
            yield self._block_event(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text)

    def block_stop_events(self, block: Block) -> Iterator[Json]:
        item = self._output_item(block)
        done = f"{_EVENT_NAMES[block.kind]}.done"
        if item["type"] == "custom_tool_call":
            yield self._block_event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._block_event(block, "custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "function_call":
            yield self._block_event(block, done, name=item["name"], arguments=block.text)
        elif block.kind != "call":
            yield self._block_event(block, done, text=block.text)
            yield self._block_event(block, "content_part.done", part=_content_part(block))
        yield {"type": "response.output_item.done", "output_index": len(self.blocks) - 1, "item": item}

    def keep_alive_event(self) -> bytes:
        """An event and not a comment, since Codex times out on a lack of events."""
        return self.encode_events([{"type": "response.in_progress", "response": self.body()}])

    def final_events(self) -> bytes:
        body = self.body()
        return self.encode_events([{"type": f"response.{body['status']}", "response": body}])

    def error_events(self, error: RequestError) -> bytes:
        """The SDKs raise on an `error` event, and agents wait for `response.failed`, so both are sent."""
        fields = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": str(error)}
        failed = {"type": "response.failed", "response": self.body() | {"status": "failed", "error": fields}}
        error_event = {"type": "error", "param": error.param} | fields | error_body(error)
        return self.encode_events([error_event, failed])

    def _block_event(self, block: Block, event_name: str, **fields: Any) -> Json:
        event: Json = {"type": f"response.{event_name}", "item_id": block.id, "output_index": len(self.blocks) - 1}
        if block.kind != "call":
            event["content_index"] = 0
        event |= fields
        if event_name.startswith("output_text"):
            event["logprobs"] = []
        return event

    def _client_tool(self, block: Block) -> ClientTool:
        """A name that no tool has is taken for a function's."""
        name = block.tool_name or ""
        return self._client_tools.get(name) or ClientTool(name)

    def _output_item(self, block: Block) -> Json:
        is_cut = block is self.blocks[-1] and self.last_piece.finish_reason == "length"
        item = {"id": block.id, "status": "incomplete" if is_cut else "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_content_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_content_part(block)]}
        tool = self._client_tool(block)
        item["call_id"] = block.id.replace("fc", "call", 1)
        if tool.type == TOOL_SEARCH:
            arguments = ArgumentsReader().read(block.text)
            return item | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.type == "custom":
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}
