"""What the three chat protocols share. Gateways pass one's fields on to another, so each takes all of these."""

from typing import Annotated, Literal

from pydantic import Field

from glm_ray.api.chat.template import Effort
from glm_ray.api.chat.tools import Json
from glm_ray.api.grammars.grammar import Shape
from glm_ray.api.protocols.fields import ApiModel
from glm_ray.api.protocols.formats import ResponseFormat
from glm_ray.api.protocols.request import ApiRequest

_Budget = Annotated[int, Field(ge=0)]  # of tokens


class _Reasoning(ApiModel):
    """OpenAI's and OpenRouter's."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: _Budget | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _Thinking(ApiModel):
    """Anthropic's and Z.ai's."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: _Budget | None = None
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
    thinking_token_budget: _Budget | None = None
    output_config: OutputConfig = OutputConfig()
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}

    @property
    def has_constraints(self) -> bool:
        return bool(self.output_config.format) or super().has_constraints

    def only_constraint(self, *own: Shape | None) -> Shape | None:
        given = self.output_config.format
        return super().only_constraint(*own, given.constraint("output_config", is_strict=True) if given else None)

    def reasoning_limit(self) -> int | None:
        budgets = self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens
        return next((budget for budget in budgets if budget is not None), None)

    def template_options(self, effort: str | None = None) -> Json:
        """`effort` is from the history, and wins over the fields. Turning thinking off wins over any effort."""
        reasoning, thinking = self.reasoning, self.thinking
        is_enabled = self.enable_thinking if thinking.type is None else thinking.type != "disabled"
        clears = {"auto": thinking.clear_thinking, "current_turn": True, "all_turns": False}[reasoning.context]
        effort = effort or self.output_config.effort or self.reasoning_effort or reasoning.effort
        if self.chat_template_kwargs.get("enable_thinking", is_enabled) is False or reasoning.enabled is False:
            effort = "none"
        options = {"enable_thinking": is_enabled, "clear_thinking": clears, "reasoning_effort": effort}
        return {key: value for key, value in options.items() if value is not None} | self.chat_template_kwargs
