"""A conversation as every protocol hands it over, and the prompt that it becomes."""

import re
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from glm_ray.api.served_model import ServedModel
from glm_ray.api.tags import END_THINK, THINK, Opening
from glm_ray.api.tools import Json, ToolUse
from glm_ray.errors import RequestError

# Claude Code puts this line first, with a value that differs between requests and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE | re.IGNORECASE)
_END_MARK = "\udffe"  # as `seams.CUT`, it can't occur in a request


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text)


def effort_options(effort: str | None) -> Json:
    """Template variables. Each template decides which efforts it knows."""
    return {} if effort is None else {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}


def call(call_id: str | None, name: str, arguments: Json) -> Json:
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_results_in_order(messages: list[Json]) -> list[Json]:
    """Templates print no ids, so the model pairs results with calls by position. Clients send them as they finish."""
    ordered: list[Json] = []
    places: dict[str, int] = {}  # of the latest turn's calls, by id
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        own = list(run)
        if is_result:
            own.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
        elif calls := next((each["tool_calls"] for each in reversed(own) if each.get("tool_calls")), None):
            ids = [str(made.get("id")) for made in calls]
            places = {call_id: index for index, call_id in enumerate(ids)} if len(set(ids)) == len(ids) else {}
        ordered += own
    return ordered


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]  # in the shape of OpenAI's chat, with strings for content and objects for arguments
    use: ToolUse = field(default_factory=ToolUse)
    options: dict[str, Any] = field(default_factory=dict)  # the template's variables
    add_generation_prompt: bool = True
    continues_final_message: bool = False

    def render(self, model: ServedModel) -> tuple[str, Opening]:
        """The prompt, with the client's text disarmed. Its end says what comes next: templates may ignore flags."""
        if model.template is None:
            raise RequestError("This checkpoint has no chat template: use /v1/completions.", param="messages")
        definitions = [tool.definition for tool in self.use.tools] or None
        given = [_with_results_in_order(self.messages), definitions, self.options]
        messages, tools, options = model.markup.disarm(given)
        if not self.continues_final_message:
            text = model.template.render(messages, self.add_generation_prompt, options | {"tools": tools})
            ending = text[-64:].rstrip()
            return text, "thinking" if ending.endswith(THINK) else "answer" if ending.endswith(END_THINK) else "fresh"
        begun = messages[-1]["content"]
        messages[-1]["content"] += f"{_END_MARK} "
        text, mark, rest = model.template.render(messages, False, options | {"tools": tools}).rpartition(_END_MARK)
        if not mark:
            raise RequestError("The chat template drops the final message, so it can't be continued.", param="messages")
        opening: Opening = "thinking" if begun.rfind(THINK) > begun.rfind(END_THINK) else "continuing"
        # A template that strips messages would have stripped this one's end.
        return text if rest.startswith(" ") else text.rstrip(), opening if begun.strip() else "answer"
