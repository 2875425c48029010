"""Finds what a rank needs from the config alone, by building and running the real model on tensors without memory.

No formula here knows a family or a kernel, so a change to either changes the plan with it.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Settings
from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import Weight
from glm_ray.kernels.runtime.dispatch import backend_for
from glm_ray.kv_cache.tensors import page_bytes, state_bytes
from glm_ray.memory.sizing import MAX_CHUNK_TOKENS, MIN_CHUNK_TOKENS, Footprint, Scratch, page_size
from glm_ray.models.families import build_model
from glm_ray.models.interface import Model
from glm_ray.models.loader.loader import Loader
from glm_ray.models.loader.sources import Shapes
from glm_ray.worker.model_runner import ModelRunner, dummy_step, dummy_verify_step
from glm_ray.worker.preflight import score_and_resample

META = torch.device("meta")
_SEQUENCES = 256
_CONTEXT_TOKENS = 2 * MAX_CHUNK_TOKENS + 1  # every layer works through a longer context in pieces of a fixed size


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_describe, value)) if isinstance(value, tuple | list) else (type(value), value)


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors without memory that are made under it, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.workspace_bytes = 0  # the part that was made empty, and not from other tensors
        self._known: dict[int, weakref.ref[Any]] = {}
        self._results: dict[Any, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(kwargs.get("device")) == "cpu" and isinstance(args[0], Tensor) and args[0].is_meta:
            return torch.empty_like(args[0], device="cpu")
        result = self._call(operation, args, kwargs)
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor) and each.is_meta and id(storage := each.untyped_storage()) not in self._known:
                self._add(storage, operation is torch.ops.aten.empty.memory_format)
        return result

    def _call(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """torch works many shapes out in Python, slowly, and layers repeat."""
        if operation._schema.is_mutable or operation.is_view:
            return operation(*args, **kwargs)
        key = (operation, _describe(args), repr(kwargs))
        if shapes := self._results.get(key):
            return torch.empty_strided(shapes[0], shapes[1], dtype=shapes[2], device=META)
        result = operation(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and id(result.untyped_storage()) not in self._known:
            self._results[key] = result.shape, result.stride(), result.dtype
        return result

    def _add(self, storage: torch.UntypedStorage, is_workspace: bool) -> None:
        key, size = id(storage), storage.nbytes()

        def count(change: int) -> None:
            self.live_bytes += change
            self.workspace_bytes += change * is_workspace
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

        def free(_: object) -> None:
            del self._known[key]
            count(-size)

        self._known[key] = weakref.ref(storage, free)
        count(size)


class _OneExpertLoader(Loader):
    """Experts are all alike, and there are up to 20,000."""

    def stack(self, count: int, load_expert: Callable[[int], Sequence[Weight]]) -> list[Weight]:
        def repeat(tensor: Tensor) -> Tensor:
            return tensor.new_empty((count, *tensor.shape))

        return [
            Weight(repeat(each.values), None if each.scale is None else repeat(each.scale), each.input_group)
            for each in load_expert(0)
        ]


class ProfileRun:
    """Rank 0 without memory. The other ranks are padded to the same sizes."""

    def __init__(self, settings: Settings, config: ModelConfig) -> None:
        self._config, self._group = config, Group(0, settings.tensor_parallel_size)
        self._ops = backend_for(META if settings.device == "cuda" else torch.device("cpu"))
        loader = _OneExpertLoader(Shapes(config), META, getattr(torch, settings.dtype), lambda _: None)
        self.allocations = Allocations()
        with self.allocations:
            self.model: Model = build_model(config, loader, self._group, self._ops, settings)

    def run(self, limits: Limits, steps: Sequence[SchedulerOutput]) -> None:
        with self.allocations:
            runner = ModelRunner(self.model, self._ops, self._group, self._config.vocab_size, limits, META)
            for step in steps:
                runner.launch(step)

    def peak_bytes(self, limits: Limits, step: SchedulerOutput) -> int:
        """The scratch of one step on a GPU."""
        return self._peak_bytes(limits, lambda runner: runner.launch(step))

    def extras_bytes(self, limits: Limits) -> int:
        return self._peak_bytes(limits, lambda runner: score_and_resample(runner, self._config.vocab_size))

    def _peak_bytes(self, limits: Limits, run: Callable[[ModelRunner], object]) -> int:
        with self.allocations as allocations:
            runner = ModelRunner(self.model, self._ops, self._group, self._config.vocab_size, limits, META)
            before = allocations.peak_bytes = allocations.live_bytes
            run(runner)
        return allocations.peak_bytes - before


def measure(settings: Settings, config: ModelConfig) -> Footprint:
    """`settings` has a real device and dtype. On CPU, scratch is not planned."""
    profile = ProfileRun(settings, config)
    declared, workspace_bytes = profile.model.cache, profile.allocations.workspace_bytes
    return Footprint(
        layers=config.num_hidden_layers,
        max_positions=config.max_position_embeddings,
        weight_bytes=profile.allocations.live_bytes - workspace_bytes,
        workspace_bytes=workspace_bytes,
        page_bytes=page_bytes(declared, page_size(settings)),
        state_bytes=state_bytes(declared),
        scratch=_scratch(profile, settings) if settings.device == "cuda" else Scratch(),
        draft_state_bytes=state_bytes(draft.draft_states) if (draft := profile.model.draft) else 0,
    )


def _scratch(profile: ProfileRun, settings: Settings) -> Scratch:
    """A peak is the highest of several lines in the number of rows, so one line above both its ends bounds it."""
    drafts = settings.speculative_tokens
    limits = Limits(page_size(settings), 0, _CONTEXT_TOKENS, MAX_CHUNK_TOKENS, _SEQUENCES, speculative_tokens=drafts)

    def peak_bytes(query_lens: list[int]) -> int:
        return profile.peak_bytes(limits, dummy_step(query_lens, [_CONTEXT_TOKENS] * len(query_lens)))

    logits_bytes = 4 * profile.model.logits_width
    many_chunks_bytes = peak_bytes([MAX_CHUNK_TOKENS // _SEQUENCES] * _SEQUENCES) - _SEQUENCES * logits_bytes
    token_bytes = max(peak_bytes([MAX_CHUNK_TOKENS]), many_chunks_bytes) // MAX_CHUNK_TOKENS + 1
    fixed_bytes = max(0, peak_bytes([MIN_CHUNK_TOKENS]) - MIN_CHUNK_TOKENS * token_bytes)
    sequence_bytes = max(logits_bytes, peak_bytes([1] * _SEQUENCES) // _SEQUENCES + 1 - token_bytes)
    for own in {1, drafts} if drafts else ():
        rows = _SEQUENCES // (1 + own) * (1 + own)
        trial_bytes = profile.peak_bytes(limits, dummy_verify_step(rows // (1 + own), own, _CONTEXT_TOKENS))
        sequence_bytes = max(sequence_bytes, trial_bytes // rows + 1 - token_bytes)
    return Scratch(fixed_bytes, token_bytes, sequence_bytes, logits_bytes, profile.extras_bytes(limits))
