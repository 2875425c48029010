"""OpenAI's /v1/chat/completions: the reply."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from glm_ray.api.generation import Generation, Piece
from glm_ray.api.json_text import Json
from glm_ray.api.parsing.parser import Delta
from glm_ray.api.protocols.openai.choices import ChoicesReply, ChoicesRequest, finite, pre_encoded
from glm_ray.api.protocols.openai.custom_tools import custom_input
from glm_ray.api.protocols.reply import new_id
from glm_ray.api.served_model import ServedModel
from glm_ray.ipc.requests import Token

_MESSAGE_KEYS = {"reasoning": "reasoning_content", "text": "content"}  # by the kind of a delta


def _function_call(name: str, arguments: str) -> Json:
    return {"id": new_id("call"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _custom_call(name: str, arguments: str) -> Json:
    return {"id": new_id("call"), "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}


class _HeldCall(NamedTuple):
    """A custom tool's call. It is sent once it is whole, since its input has to be parsed out of the arguments."""

    name: str
    argument_parts: list[str]


class ChatReply(ChoicesReply):
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def __init__(
        self,
        api_request: ChoicesRequest,
        generation: Generation,
        model: ServedModel,
        has_logprobs: bool,
        custom_tool_names: set[str],
    ) -> None:
        super().__init__(api_request, generation, model)
        self.reports_tokens = self.reports_tokens or has_logprobs
        self._has_logprobs = has_logprobs
        self._custom_tool_names = custom_tool_names
        # Both are by choice.
        self._num_calls = Counter[int]()
        self._held_calls: dict[int, _HeldCall] = {}

    def choice(self, index: int, piece: Piece, body: Json) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for kind, text in piece.deltas:
            if kind == "call":
                tool_name = text
            elif kind == "arguments":
                make_call = _custom_call if tool_name in self._custom_tool_names else _function_call
                message.setdefault("tool_calls", []).append(make_call(tool_name, text))
            else:
                key = _MESSAGE_KEYS[kind]
                message[key] = message.get(key, "") + text
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        choice = {"index": index, "message": message, "logprobs": None, "finish_reason": piece.finish_reason}
        self._add_token_fields(index, piece, choice, body)
        return choice

    def chunk_choices(self, index: int, piece: Piece, body: Json) -> list[Json]:
        """One for each delta, since many clients read only one kind of delta from a chunk."""
        deltas = [chunk_delta for delta in piece.deltas for chunk_delta in self._chunk_deltas(index, delta)]
        if piece.finish_reason:
            deltas += self._release_held_call(index)
            if not deltas or "content" not in deltas[-1]:  # The finish reason always comes in a chunk of content.
                deltas.append({"content": ""})
        elif not deltas:
            if not piece.is_first and not self.reports_tokens:
                return []
            deltas.append({"content": ""})  # It carries the role, or the tokens.
        if piece.is_first:
            deltas[0]["role"] = "assistant"
        choices: list[Json] = [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        self._add_token_fields(index, piece, choices[0], body)
        choices[-1]["finish_reason"] = piece.finish_reason
        return choices

    def usage_fields(self) -> Json:
        details = {"reasoning_tokens": self.usage().reasoning_tokens}
        return super().usage_fields() | {"completion_tokens_details": details}

    def _chunk_deltas(self, index: int, delta: Delta) -> Iterator[Json]:
        if delta.kind == "arguments":
            if index in self._held_calls:
                self._held_calls[index].argument_parts.append(delta.text)
            else:
                yield self._call_delta(index, {"function": {"arguments": delta.text}})
            return
        yield from self._release_held_call(index)
        if delta.kind != "call":
            yield {_MESSAGE_KEYS[delta.kind]: delta.text}
            return
        self._num_calls[index] += 1
        if delta.text in self._custom_tool_names:
            self._held_calls[index] = _HeldCall(delta.text, [])
        else:
            yield self._call_delta(index, _function_call(delta.text, arguments=""))

    def _release_held_call(self, index: int) -> Iterator[Json]:
        if call := self._held_calls.pop(index, None):
            yield self._call_delta(index, _custom_call(call.name, "".join(call.argument_parts)))

    def _call_delta(self, index: int, fields: Json) -> Json:
        """For the choice's latest call."""
        return {"tool_calls": [{"index": self._num_calls[index] - 1} | fields]}

    def _add_token_fields(self, index: int, piece: Piece, choice: Json, body: Json) -> None:
        if self._has_logprobs:
            choice["logprobs"] = {"content": [self._token_logprobs(token) for token in piece.tokens]}
        self.add_vllm_fields(index, piece, choice, holder_of_prompt=body)

    def _token_logprobs(self, token: Token) -> msgspec.Raw:
        top_logprobs = [self._logprob_entry(token_id, logprob) for token_id, logprob in token.top_logprobs]
        return pre_encoded(self._logprob_entry(token.token_id, token.logprob) | {"top_logprobs": top_logprobs})

    def _logprob_entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = list(self.model.tokenizer.token_bytes(token_id))
        return {"token": self.token_text(token_id), "logprob": finite(logprob), "bytes": token_bytes}
