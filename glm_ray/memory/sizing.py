"""The memory plan of one rank: it resolves every `auto` size, and itemises what the result needs. No torch."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from glm_ray.config.parallel import MIN_OVERLAPPED_TOKENS, ParallelLayout
from glm_ray.config.settings import Role, Settings
from glm_ray.integers import cdiv
from glm_ray.ipc.admission import Limits

MIB, GIB = 2**20, 2**30
MIN_CHUNK_TOKENS, MAX_CHUNK_TOKENS = 256, 16384  # of a chunk on a GPU, on `auto`
MAX_GRAPHED_CHUNK_TOKENS = 2048  # longer chunks keep the GPU busy while their kernels are launched
MAX_VERIFIED_TOKENS = 512  # of a step with drafts
_REPLAY_CHUNK_TOKENS = 2048  # a decode replica that gets its prompts from prefill computes chunks only to replay

# Bounds of `auto`.
_MIN_SLOTS, _MAX_SLOTS = 16, 1024
_MIN_POOL_TOKENS = 1024
_WANTED_POOL_TOKENS = 32768  # on a GPU that is short of memory, chunks and slots give way to so many
_HOST_CACHE_FRACTION = 0.6  # of what the host can spare
_MAX_HOST_CACHE_POOLS = 32  # times the KV pool
# On CPU it is small, so that two cores stay responsive.
_CPU_CHUNK_TOKENS, _CPU_SLOTS, _CPU_POOL_TOKENS = 512, 32, 16384
_CPU_CACHE_BYTES = 4 * GIB  # of all ranks together

# Allowances for what lies outside torch's tensors.
RUNTIME_BYTES = GIB  # CUDA's context and code, cuBLAS's workspaces, and gaps between the weights
_COMMUNICATION_BYTES = GIB
_EXCHANGE_BYTES = 512 * MIB  # more of them for a divided cache: NCCL keeps buffers for each pair of ranks
RESHARD_BYTES = 256 * MIB  # in which a decode rank stages the pages of a prefill pool with another layout
_OVERLAP_BYTES = 256 * MIB  # and for the communicators of overlapped exchanges, which have fewer channels
_GRAPH_BYTES_PER_LAYER = 2 * MIB  # the launch records of all sizes of one kind of graph


@dataclass(frozen=True)
class Scratch:
    """An upper bound on the tensors that one step has at once."""

    fixed_bytes: int = 0
    token_bytes: int = 0
    sequence_bytes: int = 0
    logits_bytes: int = 0  # the part of `sequence_bytes` that outlasts the step
    extras_bytes: int = 0  # for prompt log-probabilities and logits processors, which no graph holds
    exchange_token_bytes: int = 0  # beside all that, on the stream that overlaps a long chunk's exchanges
    image_bytes: int = 0  # for encoding the largest image, which is over before the forward pass

    def peak_bytes(self, num_tokens: int, num_seqs: int) -> int:
        return self.fixed_bytes + num_tokens * self.token_bytes + num_seqs * self.sequence_bytes


@dataclass(frozen=True)
class TowerFootprint:
    """The vision tower's part of a `Footprint`'s fields."""

    weight_bytes: int = 0
    workspace_bytes: int = 0


@dataclass(frozen=True)
class Footprint:
    """What a model needs on each rank, whatever the sizes. With stages, each field is the largest that any needs."""

    layers: int
    max_positions: int
    weight_bytes: int
    workspace_bytes: int  # scratch that the layers keep from step to step
    page_bytes: int
    state_bytes: int  # of one sequence
    scratch: Scratch
    draft_state_bytes: int = 0  # what a slot keeps for its next draft
    is_latent: bool = False  # its cache can be divided by `context_parallel_size`
    host_page_bytes: int = 1  # of all of a stage's ranks together
    host_pages_per_state: int = 0  # that one rank's part of a state checkpoint takes
    activation_bytes: int = 0  # of a token, that a stage hands to the next
    has_fp8: bool = True  # of the GPU that it was measured for
    tower: TowerFootprint = TowerFootprint()

    def in_pool(self, settings: Settings, role: Role) -> "Footprint":
        """Only replicas that take prompts hold the vision tower."""
        return self if settings.takes_prompts(role) else self.without_tower()

    def without_tower(self) -> "Footprint":
        return replace(
            self,
            weight_bytes=self.weight_bytes - self.tower.weight_bytes,
            workspace_bytes=self.workspace_bytes - self.tower.workspace_bytes,
            scratch=replace(self.scratch, image_bytes=0),
            tower=TowerFootprint(),
        )


def largest(stages: list[Footprint]) -> Footprint:
    """What suffices for each of these stages, in either pool."""

    def maxima(parts: list[Any], names: Iterable[str]) -> dict[str, Any]:
        return {name: max(getattr(part, name) for part in parts) for name in names}

    whole = maxima(stages, vars(stages[0]).keys() - {"scratch", "tower"})
    scratch = Scratch(**maxima([stage.scratch for stage in stages], vars(Scratch())))
    bare = maxima([stage.without_tower() for stage in stages], vars(TowerFootprint()))
    return Footprint(
        **whole, scratch=scratch, tower=TowerFootprint(**{name: whole[name] - bare[name] for name in bare})
    )


@dataclass(frozen=True)
class Memory:
    """The memory of a whole GPU, or on CPU of the host."""

    total_bytes: int
    unplanned_bytes: int = 0  # found in use: by other processes, or because an allowance was too small
    host_spare_bytes: int = 0  # of a GPU's host, for the host caches of all its replicas
    host_gpus: int | None = None  # None: not known

    @classmethod
    def of_host(cls) -> "Memory":
        return cls(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))

    def share_bytes(self, settings: Settings) -> int:
        """One shard's part of it. On CPU, the ranks of a replica divide the host."""
        num_shards = settings.shards_per_gpu if settings.device == "cuda" else settings.num_ranks
        return self.total_bytes // num_shards

    def budget_bytes(self, settings: Settings) -> int:
        fraction = settings.gpu_memory_fraction if settings.device == "cuda" else 1
        return int(self.share_bytes(settings) * fraction)

    def auto_host_cache_bytes(self, settings: Settings) -> int:
        """A stage gets as great a part as it has of the host's GPUs, so there is room for any that start later."""
        host_shards = max((self.host_gpus or 1) * settings.shards_per_gpu, settings.tensor_parallel_size)
        return int(self.host_spare_bytes * _HOST_CACHE_FRACTION) * settings.tensor_parallel_size // host_shards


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


def max_speculating_seqs(num_slots: int, num_drafts: int) -> int:
    """The most sequences in a speculative step that has so many drafts for each."""
    return min(num_slots, MAX_VERIFIED_TOKENS // (1 + num_drafts)) if num_drafts else num_slots


def max_graphed_tokens(num_slots: int) -> int:
    """In a graph of any kind."""
    return max(num_slots, MAX_GRAPHED_CHUNK_TOKENS, MAX_VERIFIED_TOKENS)


def max_samples(settings: Settings, role: Role, num_slots: int) -> int:
    """The most tokens of one step that get logits. For scratch, each counts as a sequence."""
    num_drafts = settings.speculative_tokens if role == "decode" else 0
    return max(num_slots, min(MAX_VERIFIED_TOKENS, num_slots * (1 + num_drafts)))


def arena_bytes(scratch: Scratch, chunk_tokens: int, num_samples: int) -> int:
    """The one block that all of a step's tensors are cut from. A quarter is added for the gaps between them."""
    encoding_bytes = scratch.image_bytes + num_samples * scratch.logits_bytes
    return (
        max(scratch.peak_bytes(chunk_tokens + num_samples, num_samples), encoding_bytes) * 5 // 4 + scratch.extras_bytes
    )


def exchange_arena_bytes(scratch: Scratch, chunk_tokens: int, num_samples: int) -> int:
    """The same for the exchanges' stream, which torch gives blocks of its own. Its few tensors leave wider gaps."""
    if chunk_tokens + num_samples < MIN_OVERLAPPED_TOKENS:
        return 0
    return scratch.exchange_token_bytes * (chunk_tokens + num_samples) * 3 // 2


def loaded_bytes(settings: Settings, footprint: Footprint) -> int:
    """What a rank has on its GPU once it has its weights, and has met the others."""
    return footprint.weight_bytes + footprint.workspace_bytes + RUNTIME_BYTES + _communication_bytes(settings)


def host_pages_per_checkpoint(settings: Settings, footprint: Footprint) -> int:
    return settings.tensor_parallel_size * footprint.host_pages_per_state


def smallest(limits: list[Limits]) -> Limits:
    """What every rank can hold: the minimum of each size."""
    by_rank = [msgspec.structs.astuple(rank_limits) for rank_limits in limits]
    return Limits(*(min(sizes) for sizes in zip(*by_rank, strict=True)))


def make_plan(settings: Settings, role: Role, footprint: Footprint, memory: Memory) -> MemoryPlan:
    """If nothing fits, this is the smallest plan that the settings allow.

    On `auto` the chunk and the slots start at their largest. Whichever needs more scratch is halved, until the plan
    fits, neither takes more than a quarter of what the weights leave, and an `auto` pool holds a useful context.
    """
    footprint = footprint.in_pool(settings, role)
    planner = _Planner(settings, role, footprint, memory)
    if settings.device != "cuda":
        return planner.plan(settings.max_prefill_tokens or _CPU_CHUNK_TOKENS, settings.max_num_seqs or _CPU_SLOTS)
    chunk_tokens = settings.max_prefill_tokens or MAX_CHUNK_TOKENS
    num_slots = settings.max_num_seqs or _MAX_SLOTS
    quarter_bytes = (planner.budget_bytes - memory.unplanned_bytes - loaded_bytes(settings, footprint)) // 4
    max_context = settings.max_model_len or footprint.max_positions
    wanted_tokens = 0 if settings.max_total_tokens else min(_WANTED_POOL_TOKENS, max_context)
    while True:
        plan = planner.plan(chunk_tokens, num_slots)
        chunk_bytes = slots_bytes = 0  # each stays 0 if that size can't be halved
        if not settings.max_prefill_tokens and chunk_tokens > MIN_CHUNK_TOKENS:
            chunk_bytes = chunk_tokens * footprint.scratch.token_bytes
        if not settings.max_num_seqs and num_slots > _MIN_SLOTS:
            # Twice, since the graphs keep a copy of their own.
            slots_bytes = 2 * max_samples(settings, role, num_slots) * footprint.scratch.sequence_bytes
        larger_bytes = max(chunk_bytes, slots_bytes)
        has_room = plan.fits and plan.limits.pool_tokens >= wanted_tokens
        if larger_bytes == 0 or (has_room and larger_bytes <= quarter_bytes):
            return plan
        if chunk_bytes >= slots_bytes:
            chunk_tokens //= 2
        else:
            num_slots //= 2


def _communication_bytes(settings: Settings) -> int:
    layout = ParallelLayout.from_settings(settings)
    if settings.device != "cuda" or layout.tensor_parallel_size == 1:
        return 0
    return _COMMUNICATION_BYTES + (_EXCHANGE_BYTES if layout.context_parallel_size > 1 else 0)


class _Sizes(NamedTuple):
    chunk_tokens: int
    num_slots: int = 0
    num_checkpoints: int = 0
    num_pages: int = 0


class _Planner:
    def __init__(self, settings: Settings, role: Role, footprint: Footprint, memory: Memory) -> None:
        self._settings, self._role, self._footprint, self._memory = settings, role, footprint, memory
        self._on_gpu, self._page_size = settings.device == "cuda", page_size(settings)
        self._cpu_cache_bytes = _CPU_CACHE_BYTES // settings.num_ranks
        self.budget_bytes = memory.budget_bytes(settings)

    def plan(self, chunk_tokens: int, max_slots: int) -> MemoryPlan:
        """Recurrent state and the KV pool get what the rest leaves. State may have room for fewer than `max_slots`."""
        settings, footprint = self._settings, self._footprint
        if not settings.takes_prompts(self._role):
            chunk_tokens = min(chunk_tokens, _REPLAY_CHUNK_TOKENS)
        sizes = _Sizes(chunk_tokens, max_slots, num_checkpoints=0, num_pages=self._min_pages())
        if footprint.state_bytes:
            sizes = self._with_state_blocks(sizes)
        if not settings.max_total_tokens:
            sizes = self._with_largest_pool(sizes)
        limits = Limits(
            page_size=self._page_size,
            num_pages=sizes.num_pages,
            max_model_len=settings.max_model_len or min(footprint.max_positions, sizes.num_pages * self._page_size),
            max_prefill_tokens=sizes.chunk_tokens,
            max_num_seqs=sizes.num_slots,
            has_state=footprint.state_bytes > 0,
            num_checkpoints=sizes.num_checkpoints,
            speculative_tokens=settings.speculative_tokens,
            has_prefix_cache=settings.prefix_cache,
            has_draft_layer=footprint.draft_state_bytes > 0,
            context_parallel_size=ParallelLayout.from_settings(settings).context_parallel_size,
            page_bytes=footprint.page_bytes,
            num_host_pages=self._host_pages(sizes),
            host_pages_per_checkpoint=host_pages_per_checkpoint(settings, footprint),
        )
        return MemoryPlan(limits, self._items(sizes), self.budget_bytes)

    def _host_pages(self, sizes: _Sizes) -> int:
        settings, page_bytes = self._settings, self._footprint.host_page_bytes
        if not settings.has_host_cache:
            return 0
        if settings.host_cache_gib:
            return int(settings.host_cache_gib * GIB) // settings.pipeline_parallel_size // page_bytes
        return min(self._memory.auto_host_cache_bytes(settings) // page_bytes, _MAX_HOST_CACHE_POOLS * sizes.num_pages)

    def _min_pages(self) -> int:
        """`max_total_tokens` is rounded down to whole pages, but the pool always holds the longest request."""
        settings = self._settings
        if settings.max_total_tokens:
            pool_pages = settings.max_total_tokens // self._page_size
        else:
            pool_pages = cdiv(min(_MIN_POOL_TOKENS, self._footprint.max_positions), self._page_size)
        return max(1, pool_pages, cdiv(settings.max_model_len or 0, self._page_size))

    def _with_state_blocks(self, sizes: _Sizes) -> _Sizes:
        """On `auto`, slots and checkpoints each get a floor, and share two fifths of what that and the pool leave.

        The floor doesn't depend on the pool, so that a smaller pool never fits worse.
        """
        settings, max_slots = self._settings, sizes.num_slots
        bare_bytes = self._total_bytes(_Sizes(sizes.chunk_tokens))
        block_bytes = self._total_bytes(_Sizes(sizes.chunk_tokens, num_slots=1)) - bare_bytes
        free_bytes = self.budget_bytes - bare_bytes if self._on_gpu else self._cpu_cache_bytes
        floor = max(1, min(_MIN_SLOTS, max_slots, free_bytes // block_bytes // 6))

        # A replica that takes no prompts needs them only so that a preempted request can resume from the host.
        saves_checkpoints = settings.prefix_cache and (settings.takes_prompts(self._role) or settings.has_host_cache)
        num_slots = settings.max_num_seqs or floor
        num_checkpoints = (settings.max_state_checkpoints or floor) if saves_checkpoints else 0
        blocks_beside_pool = (free_bytes - sizes.num_pages * self._footprint.page_bytes) // block_bytes
        extra_blocks = max(0, blocks_beside_pool - num_slots - num_checkpoints) * 2 // 5

        if saves_checkpoints and not settings.max_state_checkpoints:
            # A prefill replica's slots are soon free again, so there checkpoints are worth more.
            extra_slots = min(max_slots - num_slots, extra_blocks // (4 if self._role == "prefill" else 2))
            num_checkpoints = min(2 * max_slots, num_checkpoints + extra_blocks - extra_slots)
        else:
            extra_slots = min(max_slots - num_slots, extra_blocks)
        return sizes._replace(num_slots=num_slots + extra_slots, num_checkpoints=num_checkpoints)

    def _with_largest_pool(self, sizes: _Sizes) -> _Sizes:
        free_bytes = self.budget_bytes - self._total_bytes(sizes._replace(num_pages=0))
        if self._on_gpu:
            useful_tokens = sizes.num_slots * self._footprint.max_positions
        else:
            useful_tokens, free_bytes = _CPU_POOL_TOKENS, min(free_bytes, self._cpu_cache_bytes)
        num_pages = min(free_bytes // self._footprint.page_bytes, cdiv(useful_tokens, self._page_size))
        return sizes._replace(num_pages=max(sizes.num_pages, num_pages))

    def _total_bytes(self, sizes: _Sizes) -> int:
        return sum(self._items(sizes).values())

    def _items(self, sizes: _Sizes) -> dict[str, int]:
        settings, footprint = self._settings, self._footprint
        # There is a spare page and a spare slot, for the padding of graphs.
        num_pages, num_slots = sizes.num_pages + 1, sizes.num_slots + 1
        # An entry is an int32, and a page table may be on the GPU twice.
        page_table_bytes = 2 * 4 * cdiv(settings.max_model_len or footprint.max_positions, self._page_size)
        num_samples = max_samples(settings, self._role, sizes.num_slots)
        exchange_bytes = exchange_arena_bytes(footprint.scratch, sizes.chunk_tokens, num_samples)
        exchange_bytes += _OVERLAP_BYTES if exchange_bytes else 0
        if self._on_gpu and self._role == "decode" and settings.has_unlike_pools:
            exchange_bytes += RESHARD_BYTES
        items = {
            "weights": footprint.weight_bytes,
            "KV pool": num_pages * footprint.page_bytes + num_slots * (page_table_bytes + footprint.draft_state_bytes),
            "recurrent state": (num_slots + sizes.num_checkpoints) * footprint.state_bytes,
            "scratch": footprint.workspace_bytes + arena_bytes(footprint.scratch, sizes.chunk_tokens, num_samples),
            "graphs": self._graph_bytes(sizes.chunk_tokens, num_samples) if self._on_gpu else 0,
            "communication buffers": _communication_bytes(settings) + exchange_bytes,
            "CUDA runtime": RUNTIME_BYTES if self._on_gpu else 0,
        }
        if self._memory.unplanned_bytes:
            items["found in use"] = self._memory.unplanned_bytes
        return items

    def _graph_bytes(self, chunk_tokens: int, num_samples: int) -> int:
        """Each kind of graph keeps its own copy of its largest step's scratch, with wider gaps, and its results."""
        scratch = self._footprint.scratch
        total_bytes = max_graphed_tokens(num_samples) * self._footprint.activation_bytes
        record_bytes = self._footprint.layers * _GRAPH_BYTES_PER_LAYER
        if self._role == "decode":
            logits_bytes = num_samples * scratch.logits_bytes
            total_bytes += record_bytes * (1 + self._settings.speculative_tokens)
            total_bytes += logits_bytes + (scratch.peak_bytes(num_samples, num_samples) - logits_bytes) * 3 // 2
        if self._settings.takes_prompts(self._role):
            total_bytes += record_bytes + 2 * min(chunk_tokens, MAX_GRAPHED_CHUNK_TOKENS) * scratch.token_bytes
        return total_bytes
