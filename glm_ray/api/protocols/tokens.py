"""The routes that need no engine: vLLM's /tokenize and /detokenize, and Anthropic's count_tokens."""

from pydantic import Field, StrictInt

from glm_ray.api.chat.tools import Json
from glm_ray.api.limits import MAX_COUNTED_TOKENS
from glm_ray.api.protocols.anthropic.messages import MessagesRequest
from glm_ray.api.protocols.fields import FailFastList, RequestBody
from glm_ray.api.protocols.openai.chat import ChatRequest
from glm_ray.api.protocols.request import check_vocabulary, salt_for
from glm_ray.api.served_model import ServedModel
from glm_ray.api.size_checks import check_decoded_size
from glm_ray.api.tokenization.tokenizer import TooManyTokensError
from glm_ray.errors import RequestError


class _Tokenize(RequestBody):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    cache_salt: str = Field("", min_length=1)


class _Detokenize(RequestBody):
    tokens: FailFastList[StrictInt] = Field(max_length=MAX_COUNTED_TOKENS)


def _encode(text: str, add_special_tokens: bool, model: ServedModel, salt: bytes) -> list[int]:
    try:
        return model.tokenizer.encode(text, add_special_tokens, MAX_COUNTED_TOKENS, salt)
    except TooManyTokensError:
        message = f"The text has more than {MAX_COUNTED_TOKENS} tokens, the most that are counted."
        raise RequestError(message, 413) from None


def tokenize(body: bytes, owner: bytes, model: ServedModel, max_model_len: int | None) -> Json:
    api_request = _Tokenize.parse(body)
    model.check_name(api_request.model)
    if (api_request.prompt is None) != ("messages" in (api_request.model_extra or {})):
        raise RequestError("Give either prompt or messages.", param="prompt")
    salt = salt_for(owner, api_request.cache_salt)
    if api_request.prompt is None:
        text, _ = ChatRequest.parse(body).conversation().render(model)
        tokens = _encode(text, bool(api_request.add_special_tokens), model, salt)
    else:
        tokens = _encode(api_request.prompt, api_request.add_special_tokens is not False, model, salt)
    spell = model.tokenizer.backend.id_to_token  # not through `map`, which would let no other thread run
    spelt = [spell(token) for token in tokens] if api_request.return_token_strs else None
    return {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens, "token_strs": spelt}


def detokenize(body: bytes, model: ServedModel) -> Json:
    api_request = _Detokenize.parse(body)
    model.check_name(api_request.model)
    check_vocabulary(api_request.tokens, model, "tokens")
    check_decoded_size([api_request.tokens], model.tokenizer, "tokens")
    return {"prompt": model.tokenizer.backend.decode_batch([api_request.tokens], skip_special_tokens=False)[0]}


def count_tokens(body: bytes, owner: bytes, model: ServedModel) -> Json:
    api_request = MessagesRequest.parse(body)
    model.check_name(api_request.model)
    text, _ = api_request.conversation().render(model)
    return {
        "input_tokens": len(
            _encode(text, api_request.add_special_tokens, model, salt_for(owner, api_request.cache_salt))
        )
    }
