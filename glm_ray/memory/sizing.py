"""The memory plan of one rank: it resolves every `auto` size, and itemises what the result needs. No torch."""

import os
from dataclasses import dataclass

import msgspec

from glm_ray.config.settings import Role, Settings
from glm_ray.ipc.admission import Limits

MIB, GIB = 2**20, 2**30
MIN_CHUNK_TOKENS, MAX_CHUNK_TOKENS = 256, 16384  # of a chunk on a GPU, on `auto`
MAX_GRAPHED_CHUNK_TOKENS = 2048  # longer chunks keep the GPU busy while their kernels are launched
MAX_VERIFIED_TOKENS = 512  # of a step with drafts
_REPLAY_ROWS = 2048  # a decode replica that gets its prompts from prefill computes chunks only to replay
_MIN_BLOCKS = 16
_MIN_TOKENS = 1024

# Allowances for what lies outside torch's tensors.
RUNTIME_BYTES = GIB  # CUDA's context and code, cuBLAS's workspaces, and gaps between the weights
_COMMUNICATION_BYTES = GIB
_GRAPH_BYTES_PER_LAYER = 2 * MIB  # the launch records of all sizes of one kind of graph


@dataclass(frozen=True)
class Scratch:
    """An upper bound on the tensors that one step has at once."""

    fixed_bytes: int = 0
    token_bytes: int = 0
    sequence_bytes: int = 0
    logits_bytes: int = 0  # the part of `sequence_bytes` that outlasts the step
    extras_bytes: int = 0  # for prompt log-probabilities and steering, which no graph holds

    def peak_bytes(self, rows: int, sequences: int) -> int:
        return self.fixed_bytes + rows * self.token_bytes + sequences * self.sequence_bytes


@dataclass(frozen=True)
class Footprint:
    """What a model needs on each rank, whatever the sizes."""

    layers: int
    max_positions: int
    weight_bytes: int
    workspace_bytes: int  # scratch that the layers keep from step to step
    page_bytes: int
    state_bytes: int  # of one sequence
    scratch: Scratch
    draft_state_bytes: int = 0  # what a slot keeps for its next draft


@dataclass(frozen=True)
class Memory:
    """A whole GPU's, or on CPU a host's."""

    total_bytes: int
    unplanned_bytes: int = 0  # found in use: by other processes, or because an allowance was too small

    @classmethod
    def of_host(cls) -> "Memory":
        return cls(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))

    def share_bytes(self, settings: Settings) -> int:
        on_gpu = settings.device == "cuda"
        return self.total_bytes // (settings.shards_per_gpu if on_gpu else settings.tensor_parallel_size)

    def budget_bytes(self, settings: Settings) -> int:
        return int(self.share_bytes(settings) * (settings.gpu_memory_fraction if settings.device == "cuda" else 1))


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    items: dict[str, int]  # bytes, by what they hold
    budget_bytes: int

    @property
    def planned_bytes(self) -> int:
        return sum(self.items.values())

    @property
    def fits(self) -> bool:
        return self.planned_bytes <= self.budget_bytes


def page_size(settings: Settings) -> int:
    return settings.page_size or (64 if settings.device == "cuda" else 16)


def max_speculating_seqs(slots: int, drafts: int) -> int:
    """In a step with so many drafts."""
    return min(slots, MAX_VERIFIED_TOKENS // (1 + drafts)) if drafts else slots


def most_samples(settings: Settings, role: Role, slots: int) -> int:
    """Rows of one step that get logits. For scratch, each counts as a sequence."""
    drafts = settings.speculative_tokens * (role == "decode")
    return max(slots, min(MAX_VERIFIED_TOKENS, slots * (1 + drafts)))


def arena_bytes(scratch: Scratch, rows: int, sequences: int) -> int:
    """The one block that all of a step's tensors are cut from. A quarter is added for the gaps between them."""
    return scratch.peak_bytes(rows + sequences, sequences) * 5 // 4 + scratch.extras_bytes


def loaded_bytes(settings: Settings, footprint: Footprint) -> int:
    """What a rank has on its GPU once it has its weights, and has met the others."""
    return footprint.weight_bytes + footprint.workspace_bytes + RUNTIME_BYTES + _communication_bytes(settings)


def smallest(limits: list[Limits]) -> Limits:
    """What every rank can hold."""
    return Limits(*map(min, zip(*map(msgspec.structs.astuple, limits), strict=True)))


def make_plan(settings: Settings, role: Role, footprint: Footprint, memory: Memory) -> MemoryPlan:
    """On `auto`, rows and slots are halved, the dearer first, until each takes at most a quarter and all fits.

    If nothing fits, this is the smallest plan that the settings allow.
    """
    planner = _Planner(settings, role, footprint, memory)
    if settings.device != "cuda":  # small, so that two cores stay responsive
        return planner.plan(settings.max_prefill_tokens or 512, settings.max_num_seqs or 32)
    rows, slots = settings.max_prefill_tokens or MAX_CHUNK_TOKENS, settings.max_num_seqs or 1024
    quarter_bytes = (planner.budget_bytes - memory.unplanned_bytes - loaded_bytes(settings, footprint)) // 4
    while True:
        plan, scratch = planner.plan(rows, slots), footprint.scratch
        token_bytes = rows * scratch.token_bytes * (not settings.max_prefill_tokens and rows > MIN_CHUNK_TOKENS)
        samples = most_samples(settings, role, slots)
        slot_bytes = 2 * samples * scratch.sequence_bytes * (not settings.max_num_seqs and slots > _MIN_BLOCKS)
        if not (dearest_bytes := max(token_bytes, slot_bytes)) or (plan.fits and dearest_bytes <= quarter_bytes):
            return plan
        rows, slots = (rows // 2, slots) if token_bytes == dearest_bytes else (rows, slots // 2)


def make_plans(settings: Settings, footprint: Footprint, memory: Memory) -> dict[Role, MemoryPlan]:
    return {role: make_plan(settings, role, footprint, memory) for role in settings.roles}


def _communication_bytes(settings: Settings) -> int:
    return _COMMUNICATION_BYTES * (settings.device == "cuda" and settings.tensor_parallel_size > 1)


class _Planner:
    def __init__(self, settings: Settings, role: Role, footprint: Footprint, memory: Memory) -> None:
        self._settings, self._role, self._footprint, self._memory = settings, role, footprint, memory
        self._on_gpu, self._page_size = settings.device == "cuda", page_size(settings)
        self.budget_bytes = memory.budget_bytes(settings)

    def plan(self, rows: int, slots: int) -> MemoryPlan:
        """State and the KV pool get what the rest leaves."""
        settings, footprint, tokens_per_page = self._settings, self._footprint, self._page_size
        rows = rows if settings.takes_prompts(self._role) else min(rows, _REPLAY_ROWS)
        cpu_bytes = 4 * GIB // settings.tensor_parallel_size
        # A pool that was asked for is never exceeded, unless by the rest of the longest request's last page.
        pages = max(1, (settings.max_total_tokens or 0) // tokens_per_page, self._pages(settings.max_model_len or 0))
        if not settings.max_total_tokens:
            pages = max(pages, self._pages(min(_MIN_TOKENS, footprint.max_positions)))

        checkpoints = 0
        if footprint.state_bytes:
            bare_bytes = self._total_bytes(rows, 0, 0, 0)
            free_bytes = self.budget_bytes - bare_bytes if self._on_gpu else cpu_bytes
            block_bytes = self._total_bytes(rows, 1, 0, 0) - bare_bytes
            slots, checkpoints = self._blocks(slots, free_bytes, pages * footprint.page_bytes, block_bytes)
        if not settings.max_total_tokens:
            left_bytes = self.budget_bytes - self._total_bytes(rows, slots, checkpoints, 0)
            useful_tokens = slots * footprint.max_positions if self._on_gpu else 16384
            left_bytes = left_bytes if self._on_gpu else min(left_bytes, cpu_bytes)
            pages = max(pages, min(left_bytes // footprint.page_bytes, self._pages(useful_tokens)))

        max_model_len = settings.max_model_len or min(footprint.max_positions, pages * tokens_per_page)
        state = footprint.state_bytes > 0, checkpoints
        limits = Limits(tokens_per_page, pages, max_model_len, rows, slots, *state, settings.speculative_tokens)
        return MemoryPlan(limits, self._items(rows, slots, checkpoints, pages), self.budget_bytes)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _total_bytes(self, rows: int, slots: int, checkpoints: int, pages: int) -> int:
        return sum(self._items(rows, slots, checkpoints, pages).values())

    def _items(self, rows: int, slots: int, checkpoints: int, pages: int) -> dict[str, int]:
        """The pool and the state each have a spare. A page table may be on the GPU twice."""
        settings, footprint = self._settings, self._footprint
        table_bytes = 8 * self._pages(settings.max_model_len or footprint.max_positions)
        samples = most_samples(settings, self._role, slots)
        return {
            "weights": footprint.weight_bytes,
            "KV pool": (pages + 1) * footprint.page_bytes + (slots + 1) * (table_bytes + footprint.draft_state_bytes),
            "recurrent state": (slots + 1 + checkpoints) * footprint.state_bytes,
            "scratch": footprint.workspace_bytes + arena_bytes(footprint.scratch, rows, samples),
            "graphs": self._graph_bytes(rows, samples) * self._on_gpu,
            "communication buffers": _communication_bytes(settings),
            "CUDA runtime": RUNTIME_BYTES * self._on_gpu,
        } | ({"found in use": self._memory.unplanned_bytes} if self._memory.unplanned_bytes else {})

    def _graph_bytes(self, rows: int, samples: int) -> int:
        """Each kind keeps its own copy of its largest step's scratch, with wider gaps, and its results."""
        scratch, total = self._footprint.scratch, 0
        record_bytes = self._footprint.layers * _GRAPH_BYTES_PER_LAYER
        if self._role == "decode":
            logits_bytes = samples * scratch.logits_bytes
            total += record_bytes * (1 + self._settings.speculative_tokens)
            total += logits_bytes + (scratch.peak_bytes(samples, samples) - logits_bytes) * 3 // 2
        if self._settings.takes_prompts(self._role):
            total += record_bytes + 2 * min(rows, MAX_GRAPHED_CHUNK_TOKENS) * scratch.token_bytes
        return total

    def _blocks(self, most: int, free_bytes: int, pool_bytes: int, block_bytes: int) -> tuple[int, int]:
        """Slots and checkpoints. On `auto` each has a floor, and they share two fifths of what that and the pool leave.

        The floor doesn't depend on the pool, so that a smaller pool never fits worse.
        """
        settings = self._settings
        floor = max(1, min(_MIN_BLOCKS, most, free_bytes // block_bytes // 6))
        saves = settings.prefix_cache and settings.takes_prompts(self._role)
        slots, checkpoints = settings.max_num_seqs or floor, (settings.max_state_checkpoints or floor) * saves
        extra = max(0, (free_bytes - pool_bytes) // block_bytes - slots - checkpoints) * 2 // 5
        more_checkpoints = saves and not settings.max_state_checkpoints
        # A prefill replica's slots are soon free again, so there checkpoints are worth more.
        more_slots = min(most - slots, extra // (1 if not more_checkpoints else 4 if self._role == "prefill" else 2))
        if more_checkpoints:
            checkpoints = min(2 * most, checkpoints + extra - more_slots)
        return slots + more_slots, checkpoints
