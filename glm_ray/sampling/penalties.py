"""One sequence's logit biases, and its presence, frequency and repetition penalties. No torch."""

import copy
from array import array
from collections.abc import Sequence

from glm_ray.ipc.requests import LogitsProcessing
from glm_ray.sampling.bitmask import add_token, bitmask_of


class Penalties:
    """Biases and the first two penalties are added up into one amount for each token that has any."""

    def __init__(self, processing: LogitsProcessing, prompt: Sequence[int], vocab_size: int) -> None:
        self.token_ids = array("i", processing.logit_bias)
        self.amounts = array("f", processing.logit_bias.values())
        # The tokens that the repetition penalty applies to. It alone counts the prompt.
        self.repeated = None if processing.repetition_penalty == 1 else bitmask_of(prompt, vocab_size)
        self._presence_penalty, self._frequency_penalty = processing.presence_penalty, processing.frequency_penalty
        self.depend_on_output = bool(self.repeated is not None or self._presence_penalty or self._frequency_penalty)
        self._index_of = {token_id: index for index, token_id in enumerate(processing.logit_bias)}
        self._in_output: set[int] = set()

    def count(self, token_id: int) -> None:
        """Takes in the next token of the output."""
        if self.repeated is not None:
            add_token(self.repeated, token_id)
        if not self._presence_penalty and not self._frequency_penalty:
            return
        if token_id not in self._index_of:
            self._index_of[token_id] = len(self.token_ids)
            self.token_ids.append(token_id)
            self.amounts.append(0)
        penalty = self._frequency_penalty
        if token_id not in self._in_output:
            self._in_output.add(token_id)
            penalty += self._presence_penalty
        self.amounts[self._index_of[token_id]] -= penalty

    def after_draft(self, token_id: int) -> "Penalties":
        """A copy that has counted this token, which may yet be rejected."""
        other = copy.copy(self)
        other.token_ids, other.amounts, other.repeated = self.token_ids[:], self.amounts[:], copy.copy(self.repeated)
        other._index_of, other._in_output = dict(self._index_of), set(self._in_output)
        other.count(token_id)
        return other
