"""OpenAI's /v1/chat/completions: the reply."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from glm_ray.api.chat.tools import Json
from glm_ray.api.generation import Generation, Piece
from glm_ray.api.parsing.parser import Delta
from glm_ray.api.protocols.openai.choices import ChoicesReply, ChoicesRequest, finite, packed
from glm_ray.api.protocols.openai.custom_tools import custom_input
from glm_ray.api.protocols.reply import new_id
from glm_ray.api.served_model import ServedModel
from glm_ray.ipc.requests import Token

_KEYS = {"reasoning": "reasoning_content", "text": "content"}


def _call(name: str, arguments: str = "", is_custom: bool = False) -> Json:
    if is_custom:
        return {"id": new_id("call"), "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}
    return {"id": new_id("call"), "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatReply(ChoicesReply):
    object_type, chunk_object_type = "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        api_request: ChoicesRequest,
        generation: Generation,
        model: ServedModel,
        has_logprobs: bool,
        custom_names: set[str],
    ) -> None:
        super().__init__(api_request, generation, model)
        self._has_logprobs = has_logprobs
        self.reports_tokens |= has_logprobs
        self._calls = Counter[int]()  # by choice
        self._custom_names = custom_names
        self._held: dict[int, list[str]] = {}  # the name and arguments of a custom call that is not yet whole

    def choice(self, index: int, piece: Piece, body: Json) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for kind, text in piece.deltas:
            if kind == "call":
                name = text
            elif kind == "arguments":
                message.setdefault("tool_calls", []).append(_call(name, text, name in self._custom_names))
            else:
                message[_KEYS[kind]] = message.get(_KEYS[kind], "") + text
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        choice = {"index": index, "message": message, "logprobs": None, "finish_reason": piece.finish_reason}
        self._add_tokens(index, piece, choice, body)
        return choice

    def chunk_choices(self, index: int, piece: Piece, body: Json) -> list[Json]:
        """A chunk for each kind of delta, since many clients read only one from a chunk."""
        deltas = [each for delta in piece.deltas for each in self._deltas(index, delta)]
        deltas += self._release(index) if piece.finish_reason else []
        is_bare = not deltas and (piece.is_first or self.reports_tokens)
        if is_bare or (piece.finish_reason and not (deltas and "content" in deltas[-1])):
            deltas.append({"content": ""})
        choices: list[Json] = [
            {"index": index, "delta": each, "logprobs": None, "finish_reason": None} for each in deltas
        ]
        if piece.is_first:
            deltas[0]["role"] = "assistant"
        if choices:
            self._add_tokens(index, piece, choices[0], body)
            choices[-1]["finish_reason"] = piece.finish_reason
        return choices

    def usage_entry(self) -> Json:
        details = {"reasoning_tokens": self.usage().reasoning_tokens}
        return super().usage_entry() | {"completion_tokens_details": details}

    def _deltas(self, index: int, delta: Delta) -> Iterator[Json]:
        if delta.kind == "arguments" and index in self._held:
            self._held[index].append(delta.text)
            return
        yield from self._release(index)
        self._calls[index] += delta.kind == "call"
        if delta.kind in _KEYS:
            yield {_KEYS[delta.kind]: delta.text}
        elif delta.kind == "arguments":
            yield self._of_call(index, {"function": {"arguments": delta.text}})
        elif delta.text in self._custom_names:
            self._held[index] = [delta.text]
        else:
            yield self._of_call(index, _call(delta.text))

    def _release(self, index: int) -> Iterator[Json]:
        if index in self._held:
            name, *arguments = self._held.pop(index)
            yield self._of_call(index, _call(name, "".join(arguments), is_custom=True))

    def _of_call(self, index: int, call: Json) -> Json:
        return {"tool_calls": [{"index": self._calls[index] - 1} | call]}

    def _add_tokens(self, index: int, piece: Piece, choice: Json, body: Json) -> None:
        if self._has_logprobs:
            choice["logprobs"] = {"content": [self._with_alternatives(token) for token in piece.tokens]}
        self.add_extras(index, piece, choice, holder_of_prompt=body)

    def _with_alternatives(self, token: Token) -> msgspec.Raw:
        alternatives = [self._entry(*alternative) for alternative in token.top_logprobs]
        return packed(self._entry(token.token_id, token.logprob) | {"top_logprobs": alternatives})

    def _entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = list(self.model.tokenizer.token_bytes(token_id))
        return {"token": self.token_text(token_id), "logprob": finite(logprob), "bytes": token_bytes}
