"""What the kernels and their twins take and return."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

KernelBackend = ModuleType

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-10  # gives an all-zero group a scale that can be divided by
L2_EPS = 1e-6  # of KDA's queries and keys
KDA_TILE_TOKENS = 32


@dataclass(frozen=True)
class Weight:
    """A matrix [out, in], or one per expert [experts, out, in].

    FP8 values come with a grid of float32 scales that tiles the matrix exactly: [out, 1] for per-channel
    checkpoints, [out / 128, in / 128] or finer for block ones. The real weight is value times scale.
    """

    values: Tensor
    scale: Tensor | None = None
    input_group: int | None = None  # input columns that share one FP8 scale; None: inputs stay as they are

    @property
    def block(self) -> tuple[int, int]:
        """Rows and columns that one scale covers."""
        assert self.scale is not None
        return self.values.shape[-2] // self.scale.shape[-2], self.values.shape[-1] // self.scale.shape[-1]

    def is_like(self, other: "Weight") -> bool:
        own, others = (each.scale is not None and each.block for each in (self, other))
        return self.values.shape == other.values.shape and own == others


class Activations(NamedTuple):
    """Activations [rows, width]; FP8 ones come with float32 scales [rows, width / group]."""

    values: Tensor
    scale: Tensor | None = None


@dataclass(frozen=True)
class Routing:
    """How a router chooses. The top-k kernel is compiled for one of these."""

    top_k: int
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"
    renormalise: bool = True
    num_groups: int = 1
    kept_groups: int = 1
    factor: float = 1.0
    adds_shared: bool = False  # one more route for every row, of weight 1, to an expert after the routed ones


class Packing(NamedTuple):
    """Routes (row * top_k + choice) sorted by expert, and cut into tiles."""

    routes: Tensor  # [rows * top_k]
    tiles: Tensor  # [most tiles, 3]: expert, and the tile's first and stop in `routes`; equal when unused
    top_k: int


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads."""

    query: int
    key_value: int
    width: int


@dataclass(frozen=True)
class HostAttentionMetadata:
    """Where the sequences of a step lie, on the host. They come in order of their row counts."""

    query_lens: np.ndarray  # [sequences] rows in this step
    lengths: np.ndarray  # [sequences] tokens in the cache once this step has written its own
    pages: np.ndarray  # [sequences, most pages]; entries past a sequence's length mean nothing
    page_size: int
    slots: np.ndarray  # [sequences]
    saves: Sequence[tuple[int, int, int]] = ()  # slot, its length by then, and the block that gets its state
    graphed: bool = False  # attention is part of a CUDA graph of this many single rows
    is_exact: bool = True

    @classmethod
    def unplaced(cls, rows: int, longest: int) -> "HostAttentionMetadata":
        """Rows that only the device can place, each taken for a sequence that is no longer than `longest`."""
        ones = np.ones(rows, np.int32)
        return cls(ones, ones * longest, np.empty((rows, 0), np.int32), 0, ones, is_exact=False)


class AttentionMetadata(NamedTuple):
    """Where the rows of a step lie, on the device, all int32. Kernels that need no more can be part of any graph."""

    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    slot_mapping: Tensor  # [rows] page * page size + offset
    page_tables: Tensor  # [slots, most pages]; entries past a sequence's length mean nothing


class MlaCache(NamedTuple):
    """What all heads share of a token."""

    latents: Tensor  # [pages, page size, rank], RMS-normalised with no weight
    rope_keys: Tensor | None  # [pages, page size, rope width]


class Selection(NamedTuple):
    """The pools of neighbouring tokens that each row attends to. Without K-pool a pool is one token."""

    slot_mapping: (
        Tensor  # [rows, count] of each pool's first token; undefined for a row that sees `count` pools or fewer
    )
    pool: int


class IndexKeyWeights(NamedTuple):
    norm: Tensor  # [2, width] float32: the layer norm's weight and bias
    eps: float
    pool_bias: Tensor | None  # [pool, width] float32, added to the gates of a pool's tokens


class Runs(NamedTuple):
    """How recurrent layers go through a step, on the device, all int32.

    A sequence's rows are cut into segments at its checkpoints, and each segment into tiles.
    """

    singles: int  # leading sequences that have one row and no checkpoint; the tables leave them out
    sequences: Tensor  # [sequences, 3]: slot, first segment, stop segment
    segments: Tensor  # [segments, 4]: first row, stop row, first tile, and the block that gets the state at its end
    tiles: Tensor  # [tiles, 4]: first row, stop row, the sequence's first row, slot


class KdaWeights(NamedTuple):
    """One rank's heads of a KDA layer, all float32."""

    taps: Tensor  # [window + 1, 3 * heads * width] of the convolutions of q, k and v, oldest first
    forget_bias: Tensor  # [heads * width]
    forget_rate: Tensor  # [heads]
    lowest_log_decay: float


class MhcWeights(NamedTuple):
    """How a sublayer reads the residual streams and writes to them. With n streams there are n + n + n * n gates."""

    projection: Tensor  # [gates, n * hidden]
    scale: Tensor  # [gates] float32
    base: Tensor  # [gates] float32
    eps: float
    rounds: int


class AllReduceBuffers(NamedTuple):
    """Memory of each rank that all ranks write to, as this one has it mapped. It starts as zeros."""

    rank: int
    parts: list[Tensor]  # by owner: [rows, 2, senders, hidden]
    counts: list[Tensor]  # by owner: [rows, senders] int32, how many times each row has been sent. They wrap around
    addresses: Tensor  # [2, owners] int64, of both
    patience: int = -1  # how often to look for a part before adding whatever is there; -1 is without end

    @staticmethod
    def size_bytes(rows: int, ranks: int, like: Tensor) -> int:
        return rows * ranks * (2 * like.nbytes + 4)

    @classmethod
    def within(cls, blocks: list[Tensor], rank: int, rows: int, like: Tensor) -> "AllReduceBuffers":
        """`blocks` has each rank's bytes, and `like` is one row."""
        cut = rows * len(blocks) * 2 * like.nbytes
        parts = [block[:cut].view(like.dtype).view(rows, 2, len(blocks), -1) for block in blocks]
        counts = [block[cut:].view(torch.int32).view(rows, -1) for block in blocks]
        addresses = [[each.data_ptr() for each in kind] for kind in (parts, counts)]
        return cls(rank, parts, counts, torch.tensor(addresses, device=like.device))


class SamplingTable(NamedTuple):
    """Each slot's sampling settings."""

    floats: Tensor  # [slots, 3] float32: temperature (0: greedy), top_p, min_p
    integers: Tensor  # [slots, 3] int32: top_k (0: all), and the seed's two halves


class Sampled(NamedTuple):
    token_ids: Tensor  # [rows] int32
    normalisers: Tensor  # [rows] float32: a logit minus this is its log-probability


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
