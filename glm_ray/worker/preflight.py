"""The steps that a rank runs before it serves, so that no request is the first to compile or to allocate."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from glm_ray.config.parallel import MIN_OVERLAPPED_TOKENS
from glm_ray.config.settings import Role
from glm_ray.config.vision import VisionConfig
from glm_ray.errors import DeploymentError
from glm_ray.integers import cdiv
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import MAX_TOP_LOGPROBS
from glm_ray.ipc.scheduler_output import SchedulerOutput, StateRestore
from glm_ray.memory.sizing import max_speculating_seqs
from glm_ray.models.layers.attention.context_parallel import GATHERED_TOKENS
from glm_ray.models.layers.attention.dense_mla import MIN_EXPANDED_QUERY_TOKENS
from glm_ray.sampling.logits_processors import Adjustment
from glm_ray.sampling.prompt_logprobs import SCORED_TOKENS_AT_ONCE
from glm_ray.sampling.sampler import RESAMPLED_TOKENS_AT_ONCE
from glm_ray.worker.dummy_steps import dummy_image_step, dummy_step, dummy_verify_step
from glm_ray.worker.model_runner import ModelRunner
from glm_ray.worker.runners import Runner

_LONG_CONTEXT_CHUNK_TOKENS = 512


class PreflightStep(NamedTuple):
    progress: str  # what is reported while it runs
    step: SchedulerOutput


def powers_of_two(limit: int) -> list[int]:
    """Those below `limit`, and then `limit` itself."""
    return [2**exponent for exponent in range((limit - 1).bit_length())] + [limit]


def warm_up_steps(limits: Limits) -> Iterator[PreflightStep]:
    """Every variant of every kernel: tiles go by the number of tokens, and DSA selects only in a long context."""
    sizes = powers_of_two(limits.max_prefill_tokens + limits.max_num_seqs)
    if sizes[-1] >= MIN_OVERLAPPED_TOKENS:  # from there on a step may be cut in halves, whose tiles are smaller
        sizes.append(MIN_OVERLAPPED_TOKENS - 1)
    for num_tokens in sorted(sizes):
        yield PreflightStep(f"warming up with {num_tokens} tokens", dummy_step(_split_into_chunks(num_tokens, limits)))
    for num_tokens in (1, 2, MIN_EXPANDED_QUERY_TOKENS, _LONG_CONTEXT_CHUNK_TOKENS):
        query_lens = [min(num_tokens, limits.max_prefill_tokens, limits.max_model_len)]
        yield PreflightStep("warming up with the longest context", dummy_step(query_lens, [limits.max_model_len]))


def worst_steps(limits: Limits) -> Iterator[PreflightStep]:
    """The first and the last have the most tokens, sequences and log-probabilities. All tokens are routed alike."""
    num_seqs = limits.max_num_seqs
    chunks = _split_into_chunks(limits.max_prefill_tokens, limits)
    step = dummy_step([1] * (num_seqs - len(chunks)) + chunks, [limits.max_model_len] * num_seqs, MAX_TOP_LOGPROBS)
    yield PreflightStep("preflight with the longest chunk and every stream at the longest context", step)

    if limits.context_parallel_size > 1 and limits.max_model_len > GATHERED_TOKENS:
        step = dummy_step(chunks[-1:], [max(GATHERED_TOKENS + 1, chunks[-1])])
        yield PreflightStep("preflight with a context that is gathered in two pieces", step)

    num_tokens = min(limits.max_prefill_tokens + num_seqs, num_seqs * limits.max_model_len)
    query_len, num_longer = divmod(num_tokens, num_seqs)
    query_lens = [query_len] * (num_seqs - num_longer) + [query_len + 1] * num_longer
    step = dummy_step(query_lens, top_logprobs=MAX_TOP_LOGPROBS)
    yield PreflightStep("preflight with a short chunk in every slot", step)


def worst_verify_steps(limits: Limits) -> Iterator[PreflightStep]:
    """For each number of drafts: one stream at the longest context, and the most streams with a full pool.

    The latter also run beside the longest chunk. The others replay graphs, which can't be paused for a power budget, so
    none is longer than a real step could be.
    """
    pool_tokens = limits.pool_tokens
    for num_drafts in range(1, min(limits.speculative_tokens + 1, limits.max_model_len)):
        max_seqs = max_speculating_seqs(limits.max_num_seqs, num_drafts)
        length_in_full_pool = max(1 + num_drafts, min(limits.max_model_len, pool_tokens // max_seqs))
        for num_seqs, length in ((1, limits.max_model_len), (max_seqs, length_in_full_pool)):
            # Drafts go on from the positions that their slot's last step selected, and a shorter context selects none.
            yield PreflightStep(f"preflight with {num_drafts} drafts", dummy_step([1] * num_seqs, [length] * num_seqs))
            step = dummy_verify_step(num_seqs, num_drafts, length, MAX_TOP_LOGPROBS)
            yield PreflightStep(f"preflight with {num_drafts} drafts", step)
        chunks = _split_into_chunks(limits.max_prefill_tokens, limits)
        if num_drafts == limits.speculative_tokens and (num_seqs := max_seqs - len(chunks)) > 0:
            step = dummy_verify_step(num_seqs, num_drafts, length_in_full_pool, MAX_TOP_LOGPROBS, chunks)
            yield PreflightStep("preflight with drafts beside the longest chunk", step)


def image_steps(vision: VisionConfig) -> Iterator[PreflightStep]:
    for num_tokens in powers_of_two(vision.max_image_tokens):
        step = dummy_image_step(num_tokens, vision.depth)
        yield PreflightStep(f"preflight with an image of {num_tokens} tokens", step)


def all_steps(limits: Limits, role: Role, vision: VisionConfig | None = None) -> Iterator[PreflightStep]:
    yield from warm_up_steps(limits)
    if vision:
        yield from image_steps(vision)
    yield from worst_steps(limits)
    if role == "decode":
        yield from worst_verify_steps(limits)


def steps_to_compile(limits: Limits, role: Role) -> list[SchedulerOutput]:
    """A few steps that between them launch nearly every variant. Those that launch the most come first."""
    verify_steps = worst_verify_steps(limits) if role == "decode" else ()
    return [step for _, step in reversed([*verify_steps, *warm_up_steps(limits)])]


def run_alone(runner: Runner, step: SchedulerOutput) -> bool:
    """Takes a made-up step through this stage and no other, to its end. False if its result is not finite."""
    if isinstance(runner, ModelRunner):
        return math.isfinite(runner.launch(step).wait().logprobs[0])
    output = runner.launch(step)
    if output.keep:
        output.keep([1] * step.num_fed_back)
    return all(math.isfinite(x[0].sum().item()) for x in output.activations)


def score_and_resample(runner: Runner, vocab_size: int) -> None:
    """Launches the largest pieces of prompt scoring and of logits processing, with every token's logit changed."""
    if not isinstance(runner, ModelRunner):
        return
    limits = runner.limits
    num_seqs = min(max(SCORED_TOKENS_AT_ONCE, RESAMPLED_TOKENS_AT_ONCE), limits.max_num_seqs)
    step = dummy_step([1] * num_seqs, top_logprobs=MAX_TOP_LOGPROBS)
    step.processes_logits = True
    # Two pieces, because the second is scored while the first one's temporaries are still alive.
    step.scored_indices = step.scored_token_ids = [0] * min(2 * SCORED_TOKENS_AT_ONCE, limits.max_prefill_tokens)
    full_bitmask = np.full(cdiv(vocab_size, 32), -1, np.int32)
    token_ids, biases = np.arange(vocab_size, dtype=np.int32), np.zeros(vocab_size, np.float32)
    adjustments = [Adjustment(index, full_bitmask, full_bitmask, 2.0, token_ids, biases) for index in range(num_seqs)]
    runner.launch(step).resample(adjustments)


def check_logits(runner: Runner, model: str) -> None:
    """One token, with no past. It passes every layer, though not every expert."""
    step = dummy_step([1])
    step.restores = [StateRestore(slot=0, checkpoint=None)]
    if not run_alone(runner, step):
        raise DeploymentError(
            f"The logits of {model} are not finite (NaN or infinite) at its first token. Its weights are probably "
            "damaged: compare the files' checksums with their source's. `glm-ray doctor` checks the GPUs."
        )


def _split_into_chunks(num_tokens: int, limits: Limits) -> list[int]:
    """Query lengths in ascending order, as few as `max_model_len` allows. Any beyond `max_num_seqs` are left out."""
    num_whole, remainder = divmod(num_tokens, limits.max_model_len)
    chunks = [limits.max_model_len] * num_whole
    if remainder:
        chunks.insert(0, remainder)
    return chunks[-limits.max_num_seqs :]
