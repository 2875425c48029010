"""Turns `LLM`'s arguments into requests. They go through the HTTP API's own checks, template and grammars."""

import asyncio
import base64
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from PIL import Image

from glm_ray.api.images.decoding import BadImageError, canvas_file
from glm_ray.api.images.files import RequestImages
from glm_ray.api.images.intake import ImageIntake
from glm_ray.api.images.prompt import UnseenImagesError
from glm_ray.api.protocols.openai.chat import ChatRequest
from glm_ray.api.protocols.openai.completions import CompletionRequest
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError
from glm_ray.offline.outputs import Prepared
from glm_ray.offline.sampling_params import SamplingParams
from glm_ray.replica.threads import in_daemon_thread

Prompt = str | Sequence[int] | Mapping[str, Any]  # the last has `prompt` or `prompt_token_ids`, and maybe `cache_salt`
Conversation = Sequence[Mapping[str, Any]]
OneOrEach = SamplingParams | Sequence[SamplingParams] | None

_PROMPT_FORMS = "a string, a list of token ids, or a dict with either `prompt` or `prompt_token_ids`"


def prepare_all(
    items: Sequence[Any], sampling_params: OneOrEach, prepare: Callable[[Any, SamplingParams], Prepared]
) -> list[Prepared]:
    """Raises ValueError for the first bad one."""
    if sampling_params is None:
        sampling_params = SamplingParams()
    if isinstance(sampling_params, SamplingParams):
        sampling_params = [sampling_params] * len(items)
    if not all(isinstance(params, SamplingParams) for params in sampling_params):
        raise TypeError("sampling_params should be a SamplingParams, or a list with one for each prompt.")
    if len(sampling_params) != len(items):
        raise ValueError(f"There are {len(items)} prompts and {len(sampling_params)} SamplingParams.")
    prepared = []
    for index, (item, params) in enumerate(zip(items, sampling_params, strict=True)):
        try:
            prepared.append(prepare(item, params))
        except RequestError as error:
            raise ValueError(f"Prompt {index} is refused, so none has run. {error}") from None
    return prepared


def prepare_prompt(prompt: Prompt, params: SamplingParams, model: ServedModel, max_model_len: int) -> Prepared:
    if params.thinking_token_budget is not None:
        raise RequestError("thinking_token_budget needs the chat template: use `chat`.")
    content, cache_salt = _content_and_salt(prompt)
    values = params.request_fields(max_model_len) | {"prompt": [content], "cache_salt": cache_salt}
    text = content if isinstance(content, str) else None
    request = (
        CompletionRequest.from_values(values) if text is None else CompletionRequest.parse(_as_body(values, model))
    )
    request.keep_cache_for(b"")
    generation = request.reply(model, max_model_len).generation
    return Prepared(text, generation, params.logprobs is not None, request.stop_token_ids or [])


def prepare_conversation(
    messages: Conversation, params: SamplingParams, model: ServedModel, max_model_len: int, fields: dict[str, Any]
) -> Prepared:
    """`fields` are further ones of /v1/chat/completions."""
    reports_logprobs = params.logprobs is not None
    logprobs = {"logprobs": reports_logprobs, "top_logprobs": params.logprobs}
    values = params.request_fields(max_model_len) | logprobs | fields | {"messages": messages}
    request, images = ChatRequest.parse(_as_body(values, model)), RequestImages(model)
    request.keep_cache_for(b"")
    request.keep_images_in(images)
    while True:
        try:
            generation = request.reply(model, max_model_len).generation
            return Prepared(None, generation, reports_logprobs, request.stop_token_ids or [])
        except UnseenImagesError as unseen:
            examining = ImageIntake().examine(images, unseen.shown, unseen.room_tokens, reserve=lambda _: None)
        in_daemon_thread(asyncio.run, examining).result()  # In a notebook, this thread already has an event loop.


def _content_and_salt(prompt: Prompt) -> tuple[Any, Any]:
    content: Any = prompt
    cache_salt = None
    if isinstance(prompt, Mapping):
        if set(prompt) - {"cache_salt"} not in ({"prompt"}, {"prompt_token_ids"}):
            raise RequestError(f"It should be {_PROMPT_FORMS}, and has the keys {', '.join(map(str, prompt))}.")
        content, cache_salt = prompt.get("prompt", prompt.get("prompt_token_ids")), prompt.get("cache_salt")
        if isinstance(prompt.get("prompt_token_ids"), str):
            raise RequestError("Its `prompt_token_ids` is a string. Give text as `prompt`.")
    if isinstance(content, str):
        return content, cache_salt
    try:
        if not isinstance(content, bytes):
            return list(map(operator.index, content)), cache_salt  # NumPy's and torch's integers too
    except TypeError:
        pass
    raise RequestError(f"It should be {_PROMPT_FORMS}. For messages, use `chat`.")


def _as_body(values: dict[str, Any], model: ServedModel) -> bytes:
    """Text takes the same way in as a client's, since reading JSON is where it is made safe for the tokenizer."""
    try:
        return json.dumps(values, default=partial(_as_data_url, model=model)).encode()
    except TypeError as error:
        raise RequestError(f"{error}.") from None


def _as_data_url(image: object, model: ServedModel) -> str:
    if not isinstance(image, Image.Image):
        raise TypeError(f"Object of type {type(image).__name__} is not JSON serializable")
    if model.vision is None:
        raise RequestError(f"It holds a PIL image, but this LLM takes text only ({model.why_no_images}).")
    try:
        return "data:image/png;base64," + base64.b64encode(canvas_file(image, model.vision)).decode()
    except BadImageError as error:
        raise RequestError(f"Its PIL image of {image.width} x {image.height} can't be used: {error}.") from None
