"""A conversation as every protocol hands it over, and the prompt that it becomes."""

from dataclasses import dataclass, field
from typing import Any

from glm_ray.api.chat.tags import END_THINK, THINK, Opening
from glm_ray.api.chat.tools import Json, ToolUse
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

_END_MARK = "\udffe"  # as `splitter.TOKEN_BREAK`, it can't occur in a request


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]  # in the shape of OpenAI's chat, with strings for content and objects for arguments
    use: ToolUse = field(default_factory=ToolUse)
    listed_tools: list[Json] = field(default_factory=list)  # the definitions at the top of the prompt
    options: dict[str, Any] = field(default_factory=dict)  # the template's variables
    add_generation_prompt: bool = True
    continues_final_message: bool = False

    def render(self, model: ServedModel) -> tuple[str, Opening]:
        """The prompt, with the client's text escaped. Its end says what comes next: templates may ignore flags."""
        template, markup = model.template, model.markup_escaper
        if template is None:
            raise RequestError("This checkpoint has no chat template: use /v1/completions.", param="messages")
        messages = [markup.escape_message(message, is_continued=False) for message in self.messages[:-1]]
        messages.append(markup.escape_message(self.messages[-1], self.continues_final_message))
        if not template.needs_result_ids:  # GLM-5.3's would spend a third of its time to put them in order again
            for message in messages:
                message.pop("tool_call_id", None)
        options = markup.escape(template.with_known_effort(self.options) | {"tools": self.listed_tools or None})
        if not self.continues_final_message:
            text = template.render(messages, self.add_generation_prompt, options)
            ending = text[-64:].rstrip()
            return text, "thinking" if ending.endswith(THINK) else "answer" if ending.endswith(END_THINK) else "fresh"
        begun = messages[-1]["content"]
        messages[-1]["content"] += f"{_END_MARK} "
        text, mark, rest = template.render(messages, False, options).rpartition(_END_MARK)
        if not mark:
            raise RequestError("The chat template drops the final message, so it can't be continued.", param="messages")
        opening: Opening = "thinking" if begun.rfind(THINK) > begun.rfind(END_THINK) else "continuing"
        # A template that strips messages would have stripped this one's end.
        return text if rest.startswith(" ") else text.rstrip(), opening if begun.strip() else "answer"
