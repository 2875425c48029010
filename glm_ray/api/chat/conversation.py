"""A conversation as every protocol hands it over, and the prompt that it becomes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from glm_ray.api.chat.tags import END_THINK, THINK, Opening
from glm_ray.api.chat.template import ChatTemplate
from glm_ray.api.chat.tools import ToolUse
from glm_ray.api.images.attachments import Attachment
from glm_ray.api.json_text import Json
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

_END_MARK = "\udffe"  # Like `splitter.TOKEN_BREAK`, it is half of a surrogate pair, which no request can hold.
_TAIL_CHARACTERS = 64  # of a prompt, in which its last tag is looked for


class RenderedPrompt(NamedTuple):
    text: str  # with the images' marks
    opening: Opening


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]  # in the form of OpenAI's chat, with strings for content and objects for arguments
    tool_use: ToolUse = field(default_factory=ToolUse)
    listed_tools: list[Json] = field(default_factory=list)  # the definitions at the top of the prompt
    template_options: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    asks_for_reasoning: bool = False
    protocol_options: dict[str, Any] = field(default_factory=dict)  # what the protocol means by saying nothing
    attachments: list[Attachment] = field(default_factory=list)  # the images whose marks are in the messages

    def render(self, model: ServedModel) -> RenderedPrompt:
        """Applies the chat template. Markers and tags in the client's text are escaped, so that they stay text."""
        template, escaper = model.template, model.markup_escaper
        if template is None:
            raise RequestError("This checkpoint has no chat template: use /v1/completions.", param="messages")
        messages = [escaper.escape_message(message, is_continued=False) for message in self.messages[:-1]]
        messages.append(escaper.escape_message(self.messages[-1], self.continue_final_message))
        if not template.needs_result_ids:
            # The results are in order, and GLM-5.3's template would spend a third of its time on sorting them again.
            for message in messages:
                message.pop("tool_call_id", None)
        options = template.with_known_effort(self._options(model.template_defaults)) | {
            "tools": self.listed_tools or None
        }
        options = escaper.escape(options)
        if self.continue_final_message:
            return _render_up_to_final_content(template, messages, options)
        text = template.render(messages, self.add_generation_prompt, options)
        return RenderedPrompt(text, _opening_after(text))

    def _options(self, server_defaults: dict[str, Any]) -> dict[str, Any]:
        """The request wins over the server, also where one sets `enable_thinking` and the other an effort."""
        defaults = dict(server_defaults)
        wants_thinking = self.asks_for_reasoning or "reasoning_effort" in self.template_options
        if wants_thinking and defaults.get("enable_thinking") is False:
            del defaults["enable_thinking"]
        options = self.protocol_options | defaults | self.template_options
        if options.get("enable_thinking") is False and "reasoning_effort" not in self.template_options:
            options.pop("reasoning_effort", None)
        return options


def _opening_after(prompt: str) -> Opening:
    """It is read from the prompt and not from the request, since a template may ignore `enable_thinking`."""
    tail = prompt[-_TAIL_CHARACTERS:].rstrip()
    if tail.endswith(THINK):
        return "thinking"
    if tail.endswith(END_THINK):
        return "answer"
    return "fresh"


def _render_up_to_final_content(template: ChatTemplate, messages: list[Json], options: Json) -> RenderedPrompt:
    """Marks the end of the final message, and cuts the prompt there."""
    content = messages[-1]["content"]
    messages[-1]["content"] = f"{content}{_END_MARK} "
    text, mark, after_mark = template.render(messages, False, options).rpartition(_END_MARK)
    if not mark:
        raise RequestError("The chat template drops the final message, so it can't be continued.", param="messages")
    if not after_mark.startswith(" "):  # The template strips messages, and only the mark has kept this one's end.
        text = text.rstrip()
    if not content.strip():
        return RenderedPrompt(text, "answer")
    is_within_thinking = content.rfind(THINK) > content.rfind(END_THINK)
    return RenderedPrompt(text, "thinking" if is_within_thinking else "continuing")
