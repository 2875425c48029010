"""Finds what a rank needs from the config alone, by building and running the real model on meta tensors.

No formula here knows a family or a kernel, so a change to either changes the plan with it.
"""

import math
from collections.abc import Callable, Sequence

import torch

from glm_ray.config.model_config import DsaConfig, MlaConfig, ModelConfig
from glm_ray.config.parallel import MIN_OVERLAPPED_TOKENS, FastPaths, ParallelLayout
from glm_ray.config.settings import Settings
from glm_ray.config.stages import Stage, cut_into_stages
from glm_ray.distributed.exchanges import ExchangeStream
from glm_ray.integers import cdiv
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.runtime.dispatch import backend_for
from glm_ray.kv_cache.tensors import host_page_bytes, page_bytes, state_bytes
from glm_ray.memory.sizing import (
    MAX_CHUNK_TOKENS,
    MIN_CHUNK_TOKENS,
    Footprint,
    Scratch,
    TowerFootprint,
    largest,
    page_size,
)
from glm_ray.models.families import build_model, build_tower
from glm_ray.models.interface import Model, RankContext
from glm_ray.models.layers.attention.context_parallel import GATHERED_TOKENS
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Shapes
from glm_ray.worker.allocations import META, Allocations
from glm_ray.worker.dummy_steps import dummy_image_step, dummy_step, dummy_verify_step
from glm_ray.worker.image_encoder import ImageEncoder
from glm_ray.worker.preflight import score_and_resample
from glm_ray.worker.runners import Runner, new_runner

_NUM_SEQS = 256
_CONTEXT_TOKENS = 2 * MAX_CHUNK_TOKENS + 1  # every layer works through a longer context in pieces of a fixed size


class _CountedExchanges(ExchangeStream):
    """Tells `allocations` which tensors a GPU would make on the exchanges' stream."""

    def __init__(self, allocations: Allocations) -> None:
        super().__init__(META)
        self._allocations = allocations

    def _switch(self, to_own_stream: bool) -> None:
        self._allocations.is_in_exchange = to_own_stream


class ProfileRun:
    """A stage's first rank on meta tensors. The others are padded to the same sizes. No `stage` is the whole model."""

    def __init__(
        self, settings: Settings, config: ModelConfig, has_fp8: bool = True, stage: Stage | None = None
    ) -> None:
        self._config, self._layout = config, ParallelLayout.from_settings(settings)
        ops = backend_for(META if settings.device == "cuda" else torch.device("cpu"))
        self._context = RankContext.of(settings, config, 0, ops, META, has_fp8)
        reader = TensorReader(Shapes(config), META, self._context.dtype, lambda _: None)
        self.allocations = Allocations()
        self.tower = TowerFootprint()
        self._encoder: ImageEncoder | None = None
        self.vision = vision = settings.vision(config) if stage is None or stage.is_first else None
        with self.allocations as allocations:
            self.model: Model = build_model(self._context, reader, settings.uses_draft_layer(config), vision, stage)
            self.workspace_bytes = allocations.workspace_bytes
            if vision:
                before_bytes = allocations.live_bytes
                tower = build_tower(self._context, reader, vision)
                weight_bytes = allocations.live_bytes - before_bytes
                self._encoder = ImageEncoder(tower, vision, self._context.group, self.model.image_embeddings)
                self.tower = TowerFootprint(weight_bytes, self._encoder.buffer_bytes)
                self.workspace_bytes += self._encoder.buffer_bytes

    def overlap(self, is_on: bool) -> None:
        """Whether the long chunks of later steps overlap their exchanges."""
        self._context.group.exchanges = _CountedExchanges(self.allocations) if is_on else None

    def run(self, limits: Limits, steps: Sequence[SchedulerOutput]) -> None:
        with self.allocations:
            runner = self._new_runner(limits)
            for step in steps:
                runner.launch(step)

    def peak_bytes(self, limits: Limits, step: SchedulerOutput) -> int:
        """The scratch of one step on a GPU."""
        return self._peak_bytes(limits, lambda runner: runner.launch(step))

    def extras_bytes(self, limits: Limits) -> int:
        """The scratch of prompt scoring and logits processing."""
        return self._peak_bytes(limits, lambda runner: score_and_resample(runner, self._config.vocab_size))

    def _peak_bytes(self, limits: Limits, run: Callable[[Runner], object]) -> int:
        with self.allocations as allocations:
            runner = self._new_runner(limits)
            before_bytes = allocations.peak_bytes = allocations.live_bytes
            run(runner)
        return allocations.peak_bytes - before_bytes

    def _new_runner(self, limits: Limits) -> Runner:
        return new_runner(self._context, self.model, self._layout, limits, self._encoder)


def measure(settings: Settings, config: ModelConfig, has_fp8: bool = True) -> Footprint:
    """`settings` has a real device and dtype. On CPU, scratch is not planned."""
    return largest([_measure_stage(settings, config, has_fp8, stage) for stage in cut_into_stages(settings, config)])


def _measure_stage(settings: Settings, config: ModelConfig, has_fp8: bool, stage: Stage) -> Footprint:
    profile = ProfileRun(settings, config, has_fp8, stage)
    activation_specs = profile.model.activation_specs if settings.pipeline_parallel_size > 1 else []
    cache_specs, workspace_bytes = profile.model.cache, profile.workspace_bytes
    contexts = [_CONTEXT_TOKENS]
    if isinstance(config, DsaConfig) and ParallelLayout.from_settings(settings).context_parallel_size > 1:
        contexts.append(GATHERED_TOKENS + 1)  # a second piece has to be merged with the first
    return Footprint(
        layers=len(stage.layers),
        max_positions=config.max_position_embeddings,
        weight_bytes=profile.allocations.live_bytes - workspace_bytes,
        workspace_bytes=workspace_bytes,
        page_bytes=page_bytes(cache_specs, page_size(settings)),
        state_bytes=state_bytes(cache_specs),
        scratch=_fit_scratch(profile, settings, contexts) if settings.device == "cuda" else Scratch(),
        draft_state_bytes=state_bytes(draft.draft_states) if (draft := profile.model.draft) else 0,
        host_page_bytes=host_page_bytes(cache_specs, page_size(settings)),
        host_pages_per_state=cdiv(state_bytes(cache_specs), host_page_bytes(cache_specs, page_size(settings))),
        activation_bytes=sum(math.prod(shape) * dtype.itemsize for shape, dtype in activation_specs),
        is_latent=isinstance(config, MlaConfig),
        has_fp8=has_fp8,
        tower=profile.tower,
    )


def _fit_scratch(profile: ProfileRun, settings: Settings, contexts: list[int]) -> Scratch:
    """A straight line in tokens and sequences that lies above every step's peak.

    A step's peak is the highest of several straight lines in its number of tokens. That is convex, so a line that is
    above it at the shortest chunk and at the longest is above it in between. Each `+ 1` rounds a slope up.
    A lone chunk is tried at each of `contexts`. The line covers long chunks both overlapped and plain, since only
    the start-up finds out which they will be.
    """
    max_drafts, vision, is_last = settings.speculative_tokens, profile.vision, profile.model.stage.is_last
    limits = Limits(page_size(settings), 0, max(contexts), MAX_CHUNK_TOKENS, _NUM_SEQS, speculative_tokens=max_drafts)

    def peak_bytes(query_lens: list[int]) -> int:
        return profile.peak_bytes(limits, dummy_step(query_lens, [_CONTEXT_TOKENS] * len(query_lens)))

    def chunk_bytes(num_tokens: int) -> int:
        return max(profile.peak_bytes(limits, dummy_step([num_tokens], [length])) for length in contexts)

    logits_bytes = torch.float32.itemsize * profile.model.logits_width if is_last else 0

    def bytes_per_token() -> int:
        many_chunks_bytes = peak_bytes([MAX_CHUNK_TOKENS // _NUM_SEQS] * _NUM_SEQS) - _NUM_SEQS * logits_bytes
        return max(chunk_bytes(MAX_CHUNK_TOKENS), many_chunks_bytes) // MAX_CHUNK_TOKENS + 1

    token_bytes, shortest = bytes_per_token(), {MIN_CHUNK_TOKENS: chunk_bytes(MIN_CHUNK_TOKENS)}
    if FastPaths.wanted(settings, MAX_CHUNK_TOKENS).overlap_all_reduce:
        profile.overlap(True)
        token_bytes = max(token_bytes, bytes_per_token())
        shortest[MIN_OVERLAPPED_TOKENS] = chunk_bytes(MIN_OVERLAPPED_TOKENS)
    fixed_bytes = max(0, *(size_bytes - num_tokens * token_bytes for num_tokens, size_bytes in shortest.items()))
    exchange_bytes = cdiv(profile.allocations.exchange_peak_bytes, MAX_CHUNK_TOKENS)
    sequence_bytes = max(logits_bytes, peak_bytes([1] * _NUM_SEQS) // _NUM_SEQS + 1 - token_bytes)
    if max_drafts:
        # A verify step samples after every token, so each of its tokens counts as a sequence.
        # An earlier stage's recurrent layers keep their inputs until the counts come, for a step from each stage.
        num_steps = settings.pipeline_parallel_size if not is_last and state_bytes(profile.model.cache) else 1
        for num_drafts in {1, max_drafts}:
            num_seqs = _NUM_SEQS // (1 + num_drafts)
            verify_bytes = num_steps * profile.peak_bytes(
                limits, dummy_verify_step(num_seqs, num_drafts, _CONTEXT_TOKENS)
            )
            sequence_bytes = max(sequence_bytes, verify_bytes // (num_seqs * (1 + num_drafts)) + 1 - token_bytes)
    image_bytes = profile.peak_bytes(limits, dummy_image_step(vision.max_image_tokens, vision.depth)) if vision else 0
    extras_bytes = profile.extras_bytes(limits)
    return Scratch(fixed_bytes, token_bytes, sequence_bytes, logits_bytes, extras_bytes, exchange_bytes, image_bytes)
