"""A request's thinking budget, as a replica needs it."""

from glm_ray.api.chat.tags import CALL, END_CALL, END_THINK, KEY, THINK, Opening
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError
from glm_ray.ipc.requests import CallTags, ThinkingBudget, ThinkTags

_MAX_BUDGET_TOKENS = 2**31  # JSON has integers of any size, and the messages to a replica don't.


def thinking_budget(
    model: ServedModel, opening: Opening, tokens: int | None, may_call: bool = True
) -> ThinkingBudget | None:
    """None if there is no budget, or the prompt leaves the model no way to think."""
    if tokens is None or opening not in ("thinking", "fresh"):
        return None
    if model.vocabulary is None:
        cause = "this checkpoint has no end token, or no byte-level tokenizer"
        raise RequestError(f"A thinking budget can't be enforced: {cause}. Leave it out.")
    return ThinkingBudget(
        tokens=min(tokens, _MAX_BUDGET_TOKENS),
        closing_token_ids=model.tokenizer.encode(END_THINK, add_special_tokens=False),
        has_begun=opening == "thinking",
        think_tags=ThinkTags(THINK, END_THINK),
        call_tags=CallTags(CALL, KEY, END_CALL),
        may_call=may_call,
    )
