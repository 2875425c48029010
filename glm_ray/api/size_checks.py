"""Refuses a small request that would expand to gigabytes.

One token can decode to hundreds of bytes, and every choice has its own copy of the prompt and the grammar.
"""

from collections import Counter
from collections.abc import Iterable

from glm_ray.api.limits import MAX_DECODED_BYTES, MAX_GRAMMARS_BYTES
from glm_ray.api.protocols.reply import Reply
from glm_ray.api.tokenization.tokenizer import Tokenizer
from glm_ray.errors import RequestError

_TOKENS_PER_CALL = 2**16  # Counting holds the GIL, so other threads run only between calls.


def check_decoded_size(sequences: Iterable[list[int]], tokenizer: Tokenizer, param: str) -> None:
    counts = Counter[int]()
    for token_ids in sequences:
        for start in range(0, len(token_ids), _TOKENS_PER_CALL):
            counts.update(token_ids[start : start + _TOKENS_PER_CALL])
    decoded_bytes = sum(count * len(tokenizer.token_bytes(token_id)) for token_id, count in counts.items())
    if decoded_bytes > MAX_DECODED_BYTES:
        message = f"The reply would spell out more than {MAX_DECODED_BYTES // 2**20} MiB of {param}."
        raise RequestError(message, 413, param)


def check_expanded_size(reply: Reply, prompt_field: str) -> None:
    choices = reply.generation.choices
    if reply.repeats_prompt:
        check_decoded_size((request.prompt for request in choices), reply.model.tokenizer, prompt_field)
    grammars = [request.logits_processing.grammar or "" for request in choices if request.logits_processing]
    if sum(map(len, grammars)) > MAX_GRAMMARS_BYTES:
        message = f"The grammar times {len(choices)} choices is larger than {MAX_GRAMMARS_BYTES // 2**20} MiB."
        raise RequestError(message, param="n")
