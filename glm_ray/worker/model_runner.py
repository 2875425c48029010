"""Runs steps on a rank of the last or only stage: the forward pass, logits and sampling, eagerly or from CUDA graphs.

A step is one of three kinds:

- A decode step has one token for each sequence, and is a single graph. A draft layer follows it in a second.
- A verify step has drafts too, and is a graph for each stage: propose, lay out, verify, accept.
- A step with prompt chunks, and perhaps drafts beside them, replays at most its proposal and forward pass from graphs.

Any of them may first encode images, eagerly. Nothing here waits for the device, so the host prepares a step while
the one before it runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from glm_ray.config.parallel import ParallelLayout
from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import KernelBackend, Sampled
from glm_ray.memory.sizing import max_speculating_seqs
from glm_ray.models.interface import Batch, Model
from glm_ray.sampling.prompt_logprobs import SCORED_TOKENS_AT_ONCE, score_prompt_tokens
from glm_ray.sampling.sampler import Sampler
from glm_ray.spec_decode.mtp_proposer import MTPProposer
from glm_ray.worker.base_runner import BaseRunner
from glm_ray.worker.cuda_graphs import StagedGraphs, graph_sizes
from glm_ray.worker.dummy_steps import dummy_step
from glm_ray.worker.image_encoder import ImageEncoder
from glm_ray.worker.inputs import StepInputs
from glm_ray.worker.pending_output import DeviceOutput, HostCopy, PendingOutput
from glm_ray.worker.speculator import Speculator, Verified


class ModelRunner(BaseRunner[Tensor]):
    def __init__(
        self,
        model: Model,
        ops: KernelBackend,
        layout: ParallelLayout,
        group: Group,
        vocab_size: int,
        limits: Limits,
        device: torch.device,
        encoder: ImageEncoder | None = None,
    ) -> None:
        super().__init__(model, layout, group, limits, device, encoder)
        self._vocab_size = vocab_size
        num_slots = limits.max_num_seqs + 1  # with the spare one
        self._sampler = Sampler(ops, group, num_slots, device)
        self._proposer = MTPProposer(model.draft, num_slots, device) if model.draft else None
        self._speculator = Speculator(model, self._sampler, group, self.cache, self._page_tables, limits)
        self.decode_graphs = StagedGraphs()
        self.proposal_graphs: dict[int, StagedGraphs] = defaultdict(StagedGraphs)  # by depth
        self.verify_graphs: dict[int, StagedGraphs] = defaultdict(StagedGraphs)  # by tokens per sequence
        self._graph_logits = self._new_logits(0)  # what all but the chunks' graphs write to, once they are captured

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput, share: bytearray | None = None) -> PendingOutput:
        """`share` is this rank's of the activations from the stage before."""
        self._begin(step)
        if step.starts:
            self._sampler.start(step.starts)
        has_long_chunk = len(step.token_ids) > len(step.slots) - step.num_fed_back
        if not (has_long_chunk or step.saves or step.scored_indices):
            if step.drafts:
                return self._launch_verify(step, share)
            if graph_size := self.decode_graphs.size_for(len(step.slots)):
                return self._launch_decode_graph(step, share, graph_size)
        return self._launch_chunks(step, share)

    @torch.inference_mode()
    def propose(self, step: SchedulerOutput) -> list[list[int]]:
        """The padded drafts of a step that an earlier stage is about to begin. Unlike the rest, it waits for them."""
        if step.new_pages:
            self._page_tables.extend(step.new_pages)
        self._start_drafts(step, step.num_fed_back)
        return self._speculator.lay_out(step.num_fed_back, step.tokens_per_seq).token_ids[:, 1:].tolist()

    @torch.inference_mode()
    def capture_decode_graphs(self) -> None:
        """Whole steps, from the token that is fed back to the one that is sampled, with and without drafts."""
        limits, pool, stream = self.limits, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        shapes = [
            (num_seqs, num_drafts)
            for num_drafts in range(1 + limits.speculative_tokens)
            for num_seqs in graph_sizes(max_speculating_seqs(limits.max_num_seqs, num_drafts))
        ]
        # They share a pool, and the smaller fit into the largest's memory.
        shapes.sort(key=lambda shape: shape[0] * (1 + shape[1]), reverse=True)
        logits_buffer = self._graph_logits = self._new_logits(shapes[0][0] * (1 + shapes[0][1]))
        self._speculator.inputs.fill(dummy_step([]), 0)
        for num_seqs, num_drafts in shapes:
            if not num_drafts:
                inputs = self._prepare(dummy_step([]), num_seqs, is_decode_graph=True)
                run = partial(self._decode_stages, inputs, self._activations.for_graph(num_seqs))
                self.decode_graphs.capture(num_seqs, run, pool, stream)
                continue
            activations = self._activations.for_graph(num_seqs * (1 + num_drafts))
            run = partial(
                self._verify_stages, num_seqs, 1 + num_drafts, limits.max_model_len, logits_buffer, activations
            )
            self.verify_graphs[1 + num_drafts].capture(num_seqs, run, pool, stream)
            if self._proposer:
                run = partial(self._proposal_stages, num_seqs, num_drafts, limits.max_model_len, logits_buffer)
                self.proposal_graphs[num_drafts].capture(num_seqs, run, pool, stream)

    # Shared by all kinds of step.

    def _forward(self, batch: Batch) -> Tensor:
        return self._model.forward(batch)

    def _new_logits(self, num_samples: int) -> Tensor:
        return torch.empty((num_samples, self._model.logits_width), dtype=torch.float32, device=self._device)

    def _compute_logits(self, hidden: Tensor, logits_buffer: Tensor) -> Tensor:
        """They are the first rows of `logits_buffer`, without the columns that pad the vocabulary."""
        num_samples = len(hidden)
        self._model.project(hidden, logits_buffer[:num_samples])
        return logits_buffer[:num_samples, : self._vocab_size]

    def _resampler(
        self, step: SchedulerOutput, output: DeviceOutput, slots: Tensor, positions: Tensor
    ) -> Callable[..., None] | None:
        """Graphs sample as if no request had logits processors, and this draws those that do again."""
        if not step.processes_logits:
            return None
        return partial(self._sampler.resample, output.logits, slots, positions, output.sampled)

    # Steps whose attention metadata the host computes.

    def _launch_decode_graph(self, step: SchedulerOutput, share: bytearray | None, graph_size: int) -> PendingOutput:
        inputs = self._prepare(step, graph_size, is_decode_graph=True)
        self._receive(step, share, graph_size, is_graph=True)
        stages = self.decode_graphs.replay(graph_size)
        logits = self._graph_logits[: len(step.slots), : self._vocab_size]
        output = DeviceOutput(logits, next(stages), finish=partial(next, stages, None))
        return PendingOutput(output, step.top_logprobs, self._resampler(step, output, inputs.slots, inputs.lengths))

    def _decode_stages(self, inputs: StepInputs[Tensor], activations: list[Tensor]) -> Iterator[Any]:
        """Logits processors change the samples between the two stages."""
        self._feed_back(inputs)
        hidden = self._model.forward(self._batch(inputs, activations))
        yield (sampled := self._sample(hidden, inputs, self._graph_logits))
        if self._proposer:
            self._finish(inputs, len(hidden), hidden, sampled, verified=None)
            yield

    def _launch_chunks(self, step: SchedulerOutput, share: bytearray | None) -> PendingOutput:
        num_tokens, num_samples = step.num_tokens, len(step.slots) * step.tokens_per_seq
        verified = None
        if step.drafts:
            self._start_drafts(step, step.num_fed_back)
            verified = self._speculator.lay_out(step.num_fed_back, step.tokens_per_seq)
        drafts = self._drafts_for_processors(step, verified)
        graph_size = self._chunk_graph_size(step)
        inputs = self._prepare(step, graph_size or num_tokens)
        logits_buffer = self._new_logits(num_samples)
        if verified:
            inputs.token_ids[: verified.token_ids.numel()] = verified.token_ids.flatten()
        elif step.num_fed_back:
            self._feed_back(inputs)
        hidden = self._run_chunks(step, share, inputs, graph_size)
        sampled = self._sample(hidden.index_select(0, inputs.logits_indices), inputs, logits_buffer)
        prompt_scores = self._score_prompts(step, hidden) if step.scored_indices else None
        finish = partial(self._finish, inputs, num_tokens, hidden, sampled, verified)
        output = DeviceOutput(logits_buffer[:, : self._vocab_size], sampled, finish)
        resample = self._resampler(step, output, inputs.slots, inputs.lengths)
        return PendingOutput(output, step.top_logprobs, resample, prompt_scores, drafts)

    def _feed_back(self, inputs: StepInputs[Tensor]) -> None:
        """Fill in the tokens that the step before has sampled.

        Their sequences come first and have one token each, so the nth sequence has the nth token. Its id is 0 so far.
        """
        num_seqs = len(inputs.slots)
        last_sampled = self._sampler.last_token_ids.index_select(0, inputs.slots)
        inputs.token_ids[:num_seqs].addcmul_(last_sampled, inputs.is_fed_back[:num_seqs])

    def _sample(self, last_hidden: Tensor, inputs: StepInputs[Tensor], logits_buffer: Tensor) -> Sampled:
        return self._sampler.sample(self._compute_logits(last_hidden, logits_buffer), inputs.slots, inputs.lengths)

    def _score_prompts(self, step: SchedulerOutput, hidden: Tensor) -> Tensor:
        logits_buffer = self._new_logits(min(len(step.scored_indices), SCORED_TOKENS_AT_ONCE))
        compute_logits = partial(self._compute_logits, logits_buffer=logits_buffer)
        return score_prompt_tokens(step, hidden, compute_logits, self._vocab_size)

    def _finish(
        self, inputs: StepInputs[Tensor], num_tokens: int, hidden: Tensor, sampled: Sampled, verified: Verified | None
    ) -> Tensor | None:
        """Once the samples are final. The draft layer is in no chunk's graph, so it takes only the live tokens."""
        counts, first_samples = None, slice(None)
        last_indices, last_ids = inputs.logits_indices, sampled.token_ids
        if verified:
            first_samples = slice(None, None, verified.token_ids.shape[1])
            counts, last_samples, last_ids = self._speculator.accept(verified, inputs.slots[first_samples], last_ids)
            last_indices = last_indices[last_samples]
        if self._proposer:
            next_ids = torch.where(
                inputs.has_next_token[first_samples] > 0, inputs.next_token_ids[first_samples], last_ids
            )
            live = StepInputs(*(row[:num_tokens] for row in inputs))
            self._proposer.update(self._batch(live), hidden[:num_tokens], last_indices, next_ids)
        return counts

    # Drafts, and steps whose attention metadata the device computes.

    def _start_drafts(self, step: SchedulerOutput, num_seqs: int) -> None:
        """For the step's first sequences."""
        self._speculator.inputs.fill(step, num_seqs)
        if self._proposer and (depth := step.proposal_depth):
            if graph_size := self.proposal_graphs[depth].size_for(num_seqs):
                next(self.proposal_graphs[depth].replay(graph_size))
            else:
                next(self._proposal_stages(num_seqs, depth, max(step.lengths), self._new_logits(num_seqs)))

    def _proposal_stages(self, num_seqs: int, depth: int, max_length: int, logits_buffer: Tensor) -> Iterator[None]:
        assert self._proposer is not None
        compute_logits = partial(self._compute_logits, logits_buffer=logits_buffer)
        self._speculator.propose(self._proposer, num_seqs, depth, max_length, compute_logits)
        yield

    def _drafts_for_processors(self, step: SchedulerOutput, verified: Verified | None) -> HostCopy | None:
        """The host makes the masks that follow each draft while the device verifies."""
        return HostCopy([verified.token_ids[: step.num_fed_back, 1:]]) if verified and step.processes_logits else None

    def _launch_verify(self, step: SchedulerOutput, share: bytearray | None) -> PendingOutput:
        num_seqs, tokens_per_seq = len(step.slots), step.tokens_per_seq
        self._start_drafts(step, num_seqs)
        graph_size = self.verify_graphs[tokens_per_seq].size_for(num_seqs)
        activations = self._receive(step, share, (graph_size or num_seqs) * tokens_per_seq, bool(graph_size), num_seqs)
        if graph_size:
            logits_buffer = self._graph_logits
            stages = self.verify_graphs[tokens_per_seq].replay(graph_size)
        else:
            logits_buffer = self._new_logits(num_seqs * tokens_per_seq)
            stages = self._verify_stages(num_seqs, tokens_per_seq, max(step.lengths), logits_buffer, activations)
        drafts = self._drafts_for_processors(step, next(stages))
        sampled, slots, positions = next(stages)
        logits = logits_buffer[: num_seqs * tokens_per_seq, : self._vocab_size]
        output = DeviceOutput(logits, sampled, finish=lambda: next(stages)[:num_seqs])
        return PendingOutput(output, step.top_logprobs, self._resampler(step, output, slots, positions), drafts=drafts)

    def _verify_stages(
        self, num_seqs: int, tokens_per_seq: int, max_length: int, logits_buffer: Tensor, activations: list[Tensor]
    ) -> Iterator[Any]:
        """Between the stages, logits processors read the drafts and change the samples."""
        yield (verified := self._speculator.lay_out(num_seqs, tokens_per_seq))

        batch = self._speculator.plan_verifying(verified, max_length)
        hidden = self._model.forward(replace(batch, activations=activations))
        slots, positions = batch.metadata.slots, batch.metadata.positions + 1
        sampled = self._sampler.draw(self._compute_logits(hidden, logits_buffer), slots, positions)
        yield sampled, slots, positions

        inputs = self._speculator.inputs.first(num_seqs)
        counts, last_indices, last_ids = self._speculator.accept(verified, inputs.slots, sampled.token_ids)
        if self._proposer:
            next_ids = torch.where(inputs.has_next_token > 0, inputs.next_token_ids, last_ids)
            self._proposer.update(batch, hidden, last_indices, next_ids)
        yield counts
