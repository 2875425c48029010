"""Counts the work on prompts that are cancelled before their first token, of which no ingress knows. No torch."""

from glm_ray.ipc.counters import Counters, KeyUsage
from glm_ray.scheduler.sequence import Sequence


def _work_on_prompt(sequence: Sequence) -> KeyUsage:
    """The request itself is its ingress's to count."""
    prompt_tokens = min(sequence.scheduled, len(sequence.request.prompt))
    return KeyUsage(0, prompt_tokens, min(sequence.cached_tokens or 0, prompt_tokens), 0, sequence.joules)


class CancelledWork:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._released: dict[str, dict[str, KeyUsage]] = {}  # by ingress, and then by request id

    def note_release(self, sequence: Sequence, ingress: str) -> None:
        """Decode may hear of a cancellation first, and have prefill free the sequence before its own Abort comes."""
        if not sequence.num_output:
            self._released.setdefault(ingress, {})[sequence.request.id] = _work_on_prompt(sequence)

    def note_abort(self, request_id: str, sequence: Sequence | None, ingress: str, payer: str) -> None:
        released = self._released.get(ingress, {}).pop(request_id, None)
        if payer and (work := _work_on_prompt(sequence) if sequence else released):
            self._counters.charge(payer, "cancelled", work)

    def forget(self, ingress: str) -> None:
        self._released.pop(ingress, None)
