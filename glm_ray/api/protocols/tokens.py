"""The routes that need no engine: vLLM's /tokenize and /detokenize, and Anthropic's count_tokens."""

from pydantic import Field, StrictInt

from glm_ray.api.chat.conversation import Conversation
from glm_ray.api.images.files import RequestImages
from glm_ray.api.images.prompt import PromptEncoder
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_COUNTED_TOKENS
from glm_ray.api.protocols.anthropic.messages import MessagesRequest
from glm_ray.api.protocols.fields import FailFastList, RequestBody
from glm_ray.api.protocols.openai.chat import ChatRequest
from glm_ray.api.protocols.request import check_vocabulary, salt_for
from glm_ray.api.served_model import ServedModel
from glm_ray.api.size_checks import check_decoded_size
from glm_ray.api.tokenization.tokenizer import TooManyTokensError
from glm_ray.errors import RequestError


class _TokenizeRequest(RequestBody):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    cache_salt: str = Field("", min_length=1)


class _DetokenizeRequest(RequestBody):
    tokens: FailFastList[StrictInt] = Field(max_length=MAX_COUNTED_TOKENS)


def _encode(
    prompt: str | Conversation, add_special_tokens: bool, model: ServedModel, salt: bytes, images: RequestImages
) -> list[int]:
    text = prompt if isinstance(prompt, str) else prompt.render(model).text
    try:
        if isinstance(prompt, str) or not prompt.attachments:
            return model.tokenizer.encode(text, add_special_tokens, MAX_COUNTED_TOKENS, salt)
        encoder = PromptEncoder(model, images, prompt.attachments, salt, "messages")
        return encoder.encode(text, add_special_tokens, MAX_COUNTED_TOKENS, MAX_COUNTED_TOKENS).token_ids
    except TooManyTokensError:
        message = f"The text has more than {MAX_COUNTED_TOKENS} tokens, the most that are counted."
        raise RequestError(message, 413) from None


def tokenize(body: bytes, owner: bytes, images: RequestImages, model: ServedModel, max_model_len: int | None) -> Json:
    api_request = _TokenizeRequest.parse(body)
    model.check_name(api_request.model)
    has_prompt, has_messages = api_request.prompt is not None, "messages" in (api_request.model_extra or {})
    if has_prompt == has_messages:
        raise RequestError("Give either prompt or messages.", param="prompt")
    prompt = ChatRequest.parse(body).conversation(model) if api_request.prompt is None else api_request.prompt
    add_special_tokens = api_request.add_special_tokens
    if add_special_tokens is None:
        add_special_tokens = has_prompt  # A chat template writes its own.
    token_ids = _encode(prompt, add_special_tokens, model, salt_for(owner, api_request.cache_salt), images)
    token_strs = None
    if api_request.return_token_strs:
        id_to_token = model.tokenizer.backend.id_to_token
        token_strs = [id_to_token(token_id) for token_id in token_ids]  # `map` would let no other thread run.
    return {"count": len(token_ids), "max_model_len": max_model_len, "tokens": token_ids, "token_strs": token_strs}


def detokenize(body: bytes, model: ServedModel) -> Json:
    api_request = _DetokenizeRequest.parse(body)
    model.check_name(api_request.model)
    check_vocabulary(api_request.tokens, model, "tokens")
    check_decoded_size([api_request.tokens], model.tokenizer, "tokens")
    return {"prompt": model.tokenizer.backend.decode_batch([api_request.tokens], skip_special_tokens=False)[0]}


def count_tokens(body: bytes, owner: bytes, images: RequestImages, model: ServedModel) -> Json:
    api_request = MessagesRequest.parse(body)
    model.check_name(api_request.model)
    salt = salt_for(owner, api_request.cache_salt)
    token_ids = _encode(api_request.conversation(model), api_request.add_special_tokens, model, salt, images)
    return {"input_tokens": len(token_ids)}
