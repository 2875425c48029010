"""A request's thinking budget, as a replica needs it."""

from glm_ray.api.chat.tags import CALL, END_CALL, END_THINK, KEY, THINK, Opening
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError
from glm_ray.ipc.requests import CallTags, ThinkingBudget, ThinkTags


def thinking_budget(
    model: ServedModel, opening: Opening, tokens: int | None, may_call: bool = True
) -> ThinkingBudget | None:
    """None if there is no budget, or the prompt leaves the model no way to think."""
    if tokens is None or opening not in ("thinking", "fresh"):
        return None
    if model.vocabulary is None:
        cause = "this checkpoint has no end token, or no byte-level tokenizer"
        raise RequestError(f"A thinking budget can't be enforced: {cause}. Leave it out.")
    closing_token_ids = model.tokenizer.encode(END_THINK, add_special_tokens=False)
    has_begun = opening == "thinking"
    return ThinkingBudget(
        min(tokens, 2**31),
        closing_token_ids,
        has_begun,
        ThinkTags(THINK, END_THINK),
        CallTags(CALL, KEY, END_CALL),
        may_call,
    )
