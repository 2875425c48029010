"""The routes that need no engine: vLLM's /tokenize and /detokenize, and Anthropic's count_tokens."""

from pydantic import Field, StrictInt

from glm_ray.api.chat.tools import Json
from glm_ray.api.growth import check_spelling
from glm_ray.api.limits import MAX_COUNTED_TOKENS
from glm_ray.api.protocols.anthropic.messages import MessagesRequest
from glm_ray.api.protocols.fields import Body, Many
from glm_ray.api.protocols.openai.chat import ChatRequest
from glm_ray.api.protocols.request import check_vocabulary, salt_for
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tokenization.tokenizer import TooManyTokensError
from glm_ray.errors import RequestError


class _Tokenize(Body):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    cache_salt: str = Field("", min_length=1)


class _Detokenize(Body):
    tokens: Many[StrictInt] = Field(max_length=MAX_COUNTED_TOKENS)


def _encode(text: str, add_special_tokens: bool, model: ServedModel, salt: bytes) -> list[int]:
    try:
        return model.tokenizer.encode(text, add_special_tokens, MAX_COUNTED_TOKENS, salt)
    except TooManyTokensError:
        message = f"The text has more than {MAX_COUNTED_TOKENS} tokens, the most that are counted."
        raise RequestError(message, 413) from None


def tokenize(body: bytes, owner: bytes, model: ServedModel, max_model_len: int | None) -> Json:
    asked = _Tokenize.parse(body)
    model.check_name(asked.model)
    if (asked.prompt is None) != ("messages" in (asked.model_extra or {})):
        raise RequestError("Give either prompt or messages.", param="prompt")
    salt = salt_for(owner, asked.cache_salt)
    if asked.prompt is None:
        text, _ = ChatRequest.parse(body).conversation().render(model)
        tokens = _encode(text, bool(asked.add_special_tokens), model, salt)
    else:
        tokens = _encode(asked.prompt, asked.add_special_tokens is not False, model, salt)
    spell = model.tokenizer.backend.id_to_token  # not through `map`, which would let no other thread run
    spelt = [spell(token) for token in tokens] if asked.return_token_strs else None
    return {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens, "token_strs": spelt}


def detokenize(body: bytes, model: ServedModel) -> Json:
    asked = _Detokenize.parse(body)
    model.check_name(asked.model)
    check_vocabulary(asked.tokens, model, "tokens")
    check_spelling([asked.tokens], model.tokenizer, "tokens")
    return {"prompt": model.tokenizer.backend.decode_batch([asked.tokens], skip_special_tokens=False)[0]}


def count_tokens(body: bytes, owner: bytes, model: ServedModel) -> Json:
    asked = MessagesRequest.parse(body)
    model.check_name(asked.model)
    text, _ = asked.conversation().render(model)
    return {"input_tokens": len(_encode(text, asked.add_special_tokens, model, salt_for(owner, asked.cache_salt)))}
