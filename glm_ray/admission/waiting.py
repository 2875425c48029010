"""A request in Admission's queue."""

from typing import NamedTuple

from glm_ray.admission.ledger import RESERVED_OUTPUT_TOKENS
from glm_ray.ipc.admission import Reserve


class Waiting(NamedTuple):
    request: Reserve
    since_s: float
    work_tokens: int  # of its prompt, that no replica seemed to have cached when it arrived

    @property
    def cost_tokens(self) -> int:
        """What it takes of a share. The reply counts, or tiny prompts could take every slot."""
        return self.work_tokens + min(self.request.max_tokens, RESERVED_OUTPUT_TOKENS)
