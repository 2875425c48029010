"""The steps that a rank runs before it serves, so that no request is the first to compile or to allocate."""

import math
from collections.abc import Iterator

import numpy as np

from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import MAX_TOP_LOGPROBS
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.memory.sizing import max_speculating_seqs
from glm_ray.sampling import prompt_logprobs
from glm_ray.sampling.logits_processors import Adjustment
from glm_ray.sampling.sampler import RESAMPLED_TOKENS_AT_ONCE
from glm_ray.worker.model_runner import ModelRunner, dummy_step, dummy_verify_step

_LONG_CONTEXT_ROWS = 512


def powers_of_two(most: int) -> list[int]:
    return [2**exponent for exponent in range((most - 1).bit_length())] + [most]


def warm_up_steps(limits: Limits) -> Iterator[tuple[str, SchedulerOutput]]:
    """Every variant of every kernel: tiles go by the number of rows, and selection starts only in a long context."""
    for rows in powers_of_two(limits.max_prefill_tokens + limits.max_num_seqs):
        yield f"warming up with {rows} rows", dummy_step(_chunks(rows, limits))
    for rows in (1, 2, _LONG_CONTEXT_ROWS):
        query_lens = [min(rows, limits.max_prefill_tokens, limits.max_model_len)]
        yield "warming up with the longest context", dummy_step(query_lens, [limits.max_model_len])


def worst_steps(limits: Limits) -> Iterator[tuple[str, SchedulerOutput]]:
    """Both have the most rows, sequences and log-probabilities. All their tokens are equal, and so choose alike."""
    slots, chunks = limits.max_num_seqs, _chunks(limits.max_prefill_tokens, limits)
    step = dummy_step([1] * (slots - len(chunks)) + chunks, [limits.max_model_len] * slots, MAX_TOP_LOGPROBS)
    yield "preflight with the longest chunk and every stream at the longest context", step
    rows, longer = divmod(min(limits.max_prefill_tokens + slots, slots * limits.max_model_len), slots)
    step = dummy_step([rows] * (slots - longer) + [rows + 1] * longer, top_logprobs=MAX_TOP_LOGPROBS)
    yield "preflight with a short chunk in every slot", step


def worst_verify_steps(limits: Limits) -> Iterator[tuple[str, SchedulerOutput]]:
    """For each number of drafts: one stream at the longest context, and the most streams with a full pool.

    These replay graphs, which can't be paused for a power budget, so none is longer than a real step could be.
    """
    for drafts in range(1, min(limits.speculative_tokens + 1, limits.max_model_len)):
        most = max_speculating_seqs(limits.max_num_seqs, drafts)
        share = max(1 + drafts, min(limits.max_model_len, limits.num_pages * limits.page_size // most))
        for sequences, length in ((1, limits.max_model_len), (most, share)):
            yield f"preflight with {drafts} drafts", dummy_verify_step(sequences, drafts, length, MAX_TOP_LOGPROBS)


def varied_steps(limits: Limits, decodes: bool) -> list[SchedulerOutput]:
    """Few steps that between them launch nearly every variant. Those that need the most come first."""
    trials = worst_verify_steps(limits) if decodes else ()
    return [step for _, step in reversed([*trials, *warm_up_steps(limits)])]


def score_and_resample(runner: ModelRunner, vocab_size: int) -> None:
    """Launches a step with as many rows as scoring and steering each take at once, and every token changed."""
    limits = runner.limits
    count = min(max(prompt_logprobs.ROWS_AT_ONCE, RESAMPLED_TOKENS_AT_ONCE), limits.max_num_seqs)
    step = dummy_step([1] * count, top_logprobs=MAX_TOP_LOGPROBS)
    step.processes_logits = True
    step.scored_indices = step.scored_token_ids = [0] * min(2 * prompt_logprobs.ROWS_AT_ONCE, limits.max_prefill_tokens)
    everything = np.full(-(-vocab_size // 32), -1, np.int32)
    sparse = np.arange(vocab_size, dtype=np.int32), np.zeros(vocab_size, np.float32)
    runner.launch(step).resample([Adjustment(row, everything, everything, 2.0, *sparse) for row in range(count)])


def check_logits(runner: ModelRunner, model: str) -> None:
    """One token, with no past. It passes every layer, though not every expert."""
    step = dummy_step([1])
    step.restores = [(0, None)]
    if not math.isfinite(runner.launch(step).wait().logprobs[0]):
        raise DeploymentError(
            f"The logits of {model} are not finite (NaN or infinite) at its first token. Its weights are probably "
            "damaged: compare the files' checksums with their source's. `glm-ray doctor` checks the GPUs."
        )


def _chunks(rows: int, limits: Limits) -> list[int]:
    whole, rest = divmod(rows, limits.max_model_len)
    return ([rest] * (rest > 0) + [limits.max_model_len] * whole)[-limits.max_num_seqs :]
