"""What the three chat protocols share. Gateways pass one's fields on to another, so each takes all of these."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from pydantic import Field

from glm_ray.api.chat.conversation import Conversation
from glm_ray.api.chat.tags import CALL
from glm_ray.api.chat.thinking import thinking_budget
from glm_ray.api.generation import Generation
from glm_ray.api.grammars.grammar import Shape, constrain
from glm_ray.api.images.prompt import EncodedPrompt, PromptEncoder
from glm_ray.api.json_text import Json
from glm_ray.api.protocols.fields import ApiModel
from glm_ray.api.protocols.request import ApiRequest, check_vocabulary
from glm_ray.api.protocols.structured_outputs import ResponseFormat
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tokenization.tokenizer import TooManyTokensError
from glm_ray.config.api_settings import Effort
from glm_ray.errors import PromptTooLongError, RequestError

_TokenBudget = Annotated[int, Field(ge=0)]


class _Reasoning(ApiModel):
    """OpenAI's and OpenRouter's."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: _TokenBudget | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _Thinking(ApiModel):
    """Anthropic's and Z.ai's."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: _TokenBudget | None = None
    clear_thinking: bool | None = None


class OutputConfig(ApiModel):
    """Anthropic's."""

    effort: Effort | None = None
    format: ResponseFormat | None = None


class ChatLikeRequest(ApiRequest):
    """A request that goes through the chat template."""

    reasoning_effort: Effort | None = None
    reasoning: _Reasoning = _Reasoning()
    thinking: _Thinking = _Thinking()
    enable_thinking: bool | None = None
    thinking_token_budget: _TokenBudget | None = None
    output_config: OutputConfig = OutputConfig()
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}

    @property
    def has_constraints(self) -> bool:
        return bool(self.output_config.format) or super().has_constraints

    def only_constraint(self, *from_protocol: Shape | None) -> Shape | None:
        output_format = self.output_config.format
        from_output_config = output_format.constraint("output_config", is_strict=True) if output_format else None
        return super().only_constraint(*from_protocol, from_output_config)

    def reasoning_limit(self) -> int | None:
        budgets = self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens
        return next((budget for budget in budgets if budget is not None), None)

    @property
    def asks_for_reasoning(self) -> bool:
        """In a way that no option of the template shows."""
        return bool(self.reasoning.enabled) or self.reasoning_limit() is not None

    def template_options(self, effort_from_history: str | None = None) -> Json:
        """An effort that the history sets wins over the fields. Turning thinking off wins over any effort."""
        enable_thinking = self.enable_thinking
        if self.thinking.type is not None:
            enable_thinking = self.thinking.type != "disabled"
        clear_thinking = self.thinking.clear_thinking
        if self.reasoning.context != "auto":
            clear_thinking = self.reasoning.context == "current_turn"
        effort = effort_from_history or self.output_config.effort or self.reasoning_effort or self.reasoning.effort
        is_turned_off = self.chat_template_kwargs.get("enable_thinking", enable_thinking) is False
        if is_turned_off or self.reasoning.enabled is False:
            effort = "none"
        options = {"enable_thinking": enable_thinking, "clear_thinking": clear_thinking, "reasoning_effort": effort}
        return {key: value for key, value in options.items() if value is not None} | self.chat_template_kwargs

    def chat_generation(
        self, conversation: Conversation, protocol_constraint: Shape | None, model: ServedModel, max_model_len: int
    ) -> Generation:
        model.check_name(self.model)
        text, opening = conversation.render(model)
        prompt = self._encode(text, conversation, model, max_model_len)

        tool_use = conversation.tool_use
        constraint = self.only_constraint(protocol_constraint)
        if opening == "continuing" and (constraint or tool_use.mode == "required"):
            field = constraint.field if constraint else "tool_choice"
            raise RequestError(f"{field} can't hold for an answer that has begun: leave out one of them.", param=field)
        grammar, callable_tools = constrain(model, opening, tool_use, constraint, self._salt)
        # Tools that may not be called still stand in the prompt, so that the cached prefix stays.
        banned_token_id = model.tokenizer.tag_ids.get(CALL) if tool_use.tools and not callable_tools else None
        budget = thinking_budget(model, opening, self.reasoning_limit(), may_call=bool(callable_tools))

        generation = self.generation([prompt.token_ids], model, max_model_len, grammar, banned_token_id, budget)
        if prompt.images:
            choices = [msgspec.structs.replace(choice, images=prompt.images) for choice in generation.choices]
            generation = replace(generation, choices=choices, images=self._images)
        return replace(
            generation,
            opening=opening,
            tools=callable_tools,
            parallel_tool_calls=tool_use.is_parallel,
            is_verbatim=constraint is not None and constraint.is_verbatim,
        )

    def _encode(self, text: str, conversation: Conversation, model: ServedModel, max_model_len: int) -> EncodedPrompt:
        if not conversation.attachments:
            return EncodedPrompt(self.prompt_token_ids(text, model, max_model_len), [])
        assert self._images
        encoder = PromptEncoder(model, self._images, conversation.attachments, self._salt, self.prompt_field)
        try:
            prompt = encoder.encode(text, self.add_special_tokens, max_model_len - 1, 2 * max_model_len)
        except TooManyTokensError as error:
            raise PromptTooLongError(error.at_least, max_model_len, self.prompt_field) from None
        if model.tokenizer.highest_id >= model.config.vocab_size:
            check_vocabulary(prompt.token_ids, model, self.prompt_field)
        return prompt
