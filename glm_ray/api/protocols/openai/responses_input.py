"""OpenAI's /v1/responses: the items of a conversation."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from glm_ray.api.chat.history import History
from glm_ray.api.chat.tool_registry import ToolRegistry
from glm_ray.api.chat.tools import Tool
from glm_ray.api.json_text import Json
from glm_ray.api.protocols.content_parts import (
    as_list,
    first_unreadable_type,
    record_text,
    string_at,
    system_text,
    text_of,
    without_opaque,
)
from glm_ray.api.protocols.openai.custom_tools import custom_arguments
from glm_ray.api.protocols.openai.responses_tools import TOOL_SEARCH, ToolEntry, ToolNames
from glm_ray.api.protocols.structured_outputs import ResponseFormat
from glm_ray.errors import RequestError

_OUTCOME_KEYS = ("results", "outputs", "output", "error")  # of a hosted tool's call


def _without_ids(item: Json) -> Json:
    return {key: value for key, value in item.items() if key not in ("id", "call_id")}


class InputReader:
    """The reasoning, text and calls of one turn are items of their own, and become one message."""

    def __init__(self, history: History, registry: ToolRegistry, names: ToolNames) -> None:
        self._history = history
        self._registry = registry
        self._names = names
        # Items of type configuration_update set these, which then win over the request's fields.
        self.effort: str | None = None
        self.format: ResponseFormat | None = None

    def read(self, item: Json) -> None:
        history, attachments = self._history, self._history.attachments
        kind = string_at(item, "type") or "message"
        call_id = string_at(item, "call_id") or string_at(item, "id")
        match kind:
            case "message":
                self._read_message(item)
            case "reasoning":
                history.add_reasoning(text_of(item.get("content") or item.get("summary")))
            case "function_call":
                history.add_call(call_id, self._tool_name(item), item.get("arguments"))
            case "custom_tool_call":
                history.add_call(call_id, self._tool_name(item), custom_arguments(item.get("input") or ""))
            case "function_call_output" | "custom_tool_call_output":
                history.add_result(call_id, text_of(item.get("output"), attachments, self._registry))
            case "tool_search_call":
                history.add_call(call_id, TOOL_SEARCH, item.get("arguments"))
            case "tool_search_output":
                history.add_result(call_id, self._add_tools(item.get("tools")) or "[No tool was found.]")
            case "additional_tools":
                self._add_note(self._add_tools(item.get("tools")))
            case "configuration_update":
                self._update_configuration(item)
            case "compaction" | "compaction_summary":
                self._add_note("[Earlier turns were compacted by another server, and can't be read.]")
            case _ if kind.endswith("_output"):
                history.add_result(call_id, record_text(_without_ids(item), attachments))
            case _ if kind.endswith("_call") or kind == "program":
                self._read_built_in_call(item, kind, call_id)
            case _:
                self._add_note(text_of(item, attachments))

    def _read_message(self, item: Json) -> None:
        content, attachments = item.get("content"), self._history.attachments
        match item.get("role"):
            case "user":
                self._history.add_user(text_of(content, attachments), first_unreadable_type(content, attachments))
            case "assistant":
                self._history.add_assistant_text(text_of(content, attachments), is_new_message=True)
            case "system" | "developer":
                self._history.add_system(system_text(content, attachments))
            case "tool":
                text = text_of(content, attachments, self._registry)
                self._history.add_result(string_at(item, "tool_call_id"), text)
            case _:
                message = "In input, a message needs a role: user, assistant, system or developer."
                raise RequestError(message, param="input")

    def _read_built_in_call(self, item: Json, kind: str, call_id: str) -> None:
        """A call of one of OpenAI's own tools. A hosted one has no `call_id`, and its item holds the outcome too."""
        arguments = without_opaque(_without_ids(item))
        outcome = {key: arguments.pop(key) for key in ("status", *_OUTCOME_KEYS) if key in arguments}
        arguments.pop("result", None)  # an image, in base64
        self._history.add_call(call_id, kind.removesuffix("_call"), arguments)
        if not item.get("call_id"):
            self._history.add_hosted_result(call_id, record_text(outcome, self._history.attachments))

    def _update_configuration(self, item: Json) -> None:
        self.effort = string_at(item.get("reasoning"), "effort") or self.effort
        if isinstance(text := item.get("text"), dict):
            with suppress(ValidationError):
                self.format = ResponseFormat.model_validate(text.get("format"))
        if isinstance(changes := item.get("tools"), dict):
            self._change_tools(changes)

    def _change_tools(self, changes: Json) -> None:
        registry = self._registry
        notes = [registry.remove(self._referenced_names(reference)) for reference in as_list(changes.get("remove"))]
        kept_names = set[str]()
        for entry in as_list(changes.get("add")) + as_list(changes.get("replace")):
            if isinstance(entry, dict):
                added = self._register_tools(entry.get("definition"))
                restored = self._referenced_names(entry.get("reference"))
                notes += [registry.add(added), registry.restore(restored)]
                kept_names.update(restored, (tool.name for tool in added))
        if changes.get("replace") is not None:
            notes.append(registry.remove_all_but(kept_names))
        self._add_note("".join(notes))

    def _referenced_names(self, reference: Any) -> list[str]:
        kind = string_at(reference, "type")
        if kind == "namespace":
            return self._names.in_namespace(string_at(reference, "name"))
        return [self._tool_name(reference)] if kind in ("function", "custom") else []

    def _register_tools(self, entries: Any) -> list[Tool]:
        """Leaves out those that GLM can't be offered, since a past item is never refused."""
        tools: list[Tool] = []
        for entry in as_list(entries):
            with suppress(ValidationError):
                tools += self._names.register(ToolEntry.model_validate(entry))
        return tools

    def _add_tools(self, entries: Any) -> str:
        return self._registry.add(self._register_tools(entries))

    def _tool_name(self, item: Json) -> str:
        return self._names.name_in_prompt(string_at(item, "namespace"), string_at(item, "name"))

    def _add_note(self, text: str) -> None:
        if text:
            self._history.add_system(text)
