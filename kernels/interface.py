"""The interface of the kernels: the records that they take and return, and then `KernelBackend`, the operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-10  # gives an all-zero group a scale that can be divided by
L2_EPS = 1e-6  # of KDA's queries and keys
KDA_TILE_TOKENS = 32
# A partial attention is an output over only some of a token's keys, followed by this many more elements. They begin
# with its log-sum-exp, in float32 and to base 2, so that one exchange moves both. Without keys it is zeros and -inf.
PARTIAL_TAIL = 16
_MAX_UNPINNED_BYTES = 64 << 10


Code = Literal["e2m1", "int4", "int8"]


@dataclass(frozen=True)
class Weight:
    """A matrix [out, in], or one per expert [experts, out, in].

    FP8 values come with a grid of float32 scales that tiles the matrix exactly: [out, 1] for per-channel
    checkpoints, [out / 128, in / 128] or finer for block ones. The real weight is value times scale.

    With a `code` it is packed: its values are bytes [out, in * bits / 8], the earlier integer in the lower bits, and
    E2M1 as reference/packed.py scatters it. Each group of a row's inputs has a scale [groups, out], so that those of
    one step of a GEMM lie together. A uint8 scale is a biased exponent of 2. Integers are unsigned, less their group's
    zero point or else the middle of their range.
    """

    values: Tensor
    scale: Tensor | None = None
    input_group: int | None = None  # input columns that share one FP8 scale; None: inputs stay as they are
    code: Code | None = None
    zeros: Tensor | None = None  # uint8, shaped as `scale`
    outer_scale: Tensor | None = None  # float32 [out / `outer_rows`]: a further factor for each run of rows

    @property
    def bits(self) -> int:
        return 4 if self.code in ("e2m1", "int4") else 8 * self.values.itemsize

    @property
    def shape(self) -> tuple[int, int]:
        """Out and in."""
        return self.values.shape[-2], self.values.shape[-1] * 8 * self.values.itemsize // self.bits

    @property
    def block(self) -> tuple[int, int]:
        """Rows and columns that one scale covers."""
        assert self.scale is not None
        rows, columns = self.shape
        if self.code:
            return 1, columns // self.scale.shape[-2]
        return rows // self.scale.shape[-2], columns // self.scale.shape[-1]

    @property
    def outer_rows(self) -> int:
        return self.shape[0] // (1 if self.outer_scale is None else self.outer_scale.shape[-1])

    def is_like(self, other: "Weight") -> bool:
        """Whether the two, which are of one format, have one shape, so that they can be stacked as experts."""
        if self.values.shape != other.values.shape or (self.scale is None) != (other.scale is None):
            return False
        return self.scale is None or self.block == other.block


class Activations(NamedTuple):
    """Activations [tokens, width]; FP8 ones come with float32 scales [tokens, width / group]."""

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
    adds_shared: bool = False  # one more route for every token, of weight 1, to an expert after the routed ones


class Packing(NamedTuple):
    """Routes (token * top_k + choice) sorted by expert, and cut into tiles."""

    routes: Tensor  # [tokens * top_k]
    tiles: Tensor  # [max tiles, 3]: expert, and the tile's first and stop in `routes`; equal when unused
    top_k: int


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads."""

    query: int
    key_value: int
    width: int


@dataclass(frozen=True)
class HostAttentionMetadata:
    """Where the sequences of a step lie, on the host. They come in order of their token counts."""

    query_lens: np.ndarray  # [sequences] tokens in this step
    lengths: np.ndarray  # [sequences] tokens in the cache once this step has written its own
    pages: np.ndarray  # [sequences, max pages]; entries past a sequence's length mean nothing
    page_size: int
    slots: np.ndarray  # [sequences]
    saves: Sequence[tuple[int, int, int]] = ()  # slot, its length by then, and the block that gets its state
    graphed: bool = False  # attention is part of a CUDA graph of this many decodes
    is_exact: bool = True  # False when only the device knows the lengths, and `lengths` are upper bounds
    # The step's first tokens may yet be rejected. Each counts as a sequence here, though `tokens_per_seq` of them are
    # one's. A sequence with fewer is padded at its end, with tokens at position 0 of the spare slot.
    verified_tokens: int = 0
    tokens_per_seq: int = 1

    @classmethod
    def unplaced(cls, num_seqs: int, tokens_per_seq: int, longest: int) -> "HostAttentionMetadata":
        """For tokens whose positions only the device knows, in sequences of up to `longest` tokens."""
        ones = np.ones(num_seqs * tokens_per_seq, np.int32)
        no_pages, verified_tokens = np.empty((len(ones), 0), np.int32), len(ones) if tokens_per_seq > 1 else 0
        return cls(ones, ones * longest, no_pages, 0, ones, (), False, False, verified_tokens, tokens_per_seq)


class AttentionMetadata(NamedTuple):
    """Where the tokens of a step lie, on the device, all int32. Kernels that need no more can be part of any graph."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens] page * page size + offset
    page_tables: Tensor  # [slots, max pages]; entries past a sequence's length mean nothing


class MlaCache(NamedTuple):
    """One layer's MLA cache, which all heads share."""

    latents: Tensor  # [pages, page size, rank], RMS-normalised with no weight
    rope_keys: Tensor | None  # [pages, page size, rope width]


class MlaLayout(NamedTuple):
    """The sizes of an `MlaCache`, in the order of the kernels' constants. Strides are from one page to the next."""

    rank: int
    rope_width: int
    page_size: int
    latent_stride: int
    rope_stride: int


class Selection(NamedTuple):
    """DSA's choice: the pools of neighbouring tokens that each token attends to.

    Without K-pool, a pool is one token.
    """

    # [tokens, count]: where each selected pool's first token lies in the cache. It is undefined for a token that sees
    # `count` pools or fewer, since that token attends to all of them.
    slot_mapping: Tensor
    pool: int  # tokens in a pool

    @property
    def max_keys(self) -> int:
        """A token also attends to its own unfinished pool."""
        return (self.slot_mapping.shape[1] + 1) * self.pool - 1


class ExpandedKeys(NamedTuple):
    """A piece of one sequence's context, as MLA's expanded form attends to it."""

    keys: Tensor  # [keys, heads, width]. Its last columns are left for the rope keys, and may be overwritten
    rope_keys: Tensor | None  # [keys, rope width]: the end of every head's key
    values: Tensor  # [keys, heads, value width]


class AttentionPart(NamedTuple):
    """Attention over some of a sequence's keys."""

    output: Tensor  # [tokens, heads, width]
    log_sums: Tensor  # [tokens, heads] float32: the scores' log-sum-exp, to base 2, by which parts are merged


class HeldKeys(NamedTuple):
    """Which tokens of a divided cache an `MlaCache` has: one rank's own, or some pages gathered from all ranks.

    Slot s of the pool is stored by rank s % num_ranks, at its slot s // num_ranks.
    """

    page_size: int  # of all ranks together
    num_ranks: int
    owners: range  # the ranks whose tokens it has, each one's pages after those of the one before
    pages_per_owner: int = 0
    page_indices: Tensor | None = None  # [pool's pages] int32: where among those a page lies, or -1. None: unmoved


class KeyLists(NamedTuple):
    """The keys that each token attends to in one `MlaCache`. All int32."""

    counts: Tensor  # [tokens], which may be 0
    slot_mapping: Tensor | None = None  # [tokens, most keys]. None: they are the first of its sequence's pages


class IndexKeyWeights(NamedTuple):
    norm: Tensor  # [2, width] float32: the layer norm's weight and bias
    eps: float
    pool_bias: Tensor | None  # [pool, width] float32, added to the gates of a pool's tokens


class Runs(NamedTuple):
    """How recurrent layers go through a step, on the device, all int32.

    A sequence's tokens are cut into segments at its checkpoints, and each segment into tiles.
    """

    singles: int  # leading sequences that have one token and no checkpoint; the tables leave them out
    sequences: Tensor  # [sequences, 3]: slot, first segment, stop segment
    segments: Tensor  # [segments, 4]: first token, stop token, first tile, and the block that gets the state at its end
    tiles: Tensor  # [tiles, 4]: first token, stop token, the sequence's first token, slot


class KdaWeights(NamedTuple):
    """One rank's heads of a KDA layer, all float32."""

    taps: Tensor  # [window + 1, 3 * heads * width] of the convolutions of q, k and v, oldest first
    forget_bias: Tensor  # [heads * width]
    forget_rate: Tensor  # [heads]
    lowest_log_decay: float


class MhcWeights(NamedTuple):
    """How a sublayer reads mHC's residual streams and writes to them. For n streams there are n + n + n * n gates."""

    projection: Tensor  # [gates, n * hidden]
    scale: Tensor  # [gates] float32
    base: Tensor  # [gates] float32
    eps: float
    rounds: int  # of Sinkhorn's iteration, which balances the mixing matrix


class SamplingTable(NamedTuple):
    """Each slot's sampling settings."""

    floats: Tensor  # [slots, 3] float32: temperature (0: greedy), top_p, min_p
    integers: Tensor  # [slots, 3] int32: top_k (0: all), and the seed's two halves


class Sampled(NamedTuple):
    token_ids: Tensor  # [tokens] int32
    normalisers: Tensor  # [tokens] float32: a logit minus this is its log-probability


def _sendable(array: np.ndarray, device: torch.device) -> Tensor:
    """CUDA takes a small copy's bytes with the command. A larger one could wait for the GPU unless it is pinned."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" and array.nbytes > _MAX_UNPINNED_BYTES else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    return _sendable(array, device).to(device, non_blocking=True)


def upload_into(array: np.ndarray, out: Tensor) -> None:
    """As `upload`, into memory whose address a CUDA graph knows."""
    out.copy_(_sendable(array, out.device), non_blocking=True)


class PlannedAttention(Protocol):
    """Causal GQA over the paged cache."""

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        """Called once in each step, for all layers."""

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        """q [tokens, heads, width] and cache [pages, page size, 2, key_value, width] to [tokens, heads, width]."""


class KernelBackend(Protocol):
    """Every operation that a model runs on its device. A backend is a module with these functions.

    `reference` is plain PyTorch, defines the results, and serves on the CPU. `triton.backend` serves on GPUs, and runs
    on meta tensors for the memory plan. `runtime.dispatch` chooses one, and there mypy checks both against this class.

    A `group` is the number of neighbouring columns that share an FP8 scale; None leaves activations unquantised.
    A `cos_sin` of MLA or the indexer is [tokens, rope width]: the cosine and the sine of each pair of columns.
    """

    # Norms and quantisation

    def quantise(self, x: Tensor, group: int | None) -> Activations:
        """x [tokens, width] in FP8, with the scales that take each group's largest magnitude to FP8's largest."""

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, group: int | None
    ) -> tuple[Tensor, Activations]:
        """Adds `update` to residual [tokens, hidden] in place, and returns its norm, plain and quantised."""

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of each head of x [tokens, heads * width], times the sigmoid of `gate`."""

    def mhc_mix(
        self,
        streams: Tensor,
        update: Tensor | None,
        gates: Tensor | None,
        connection: MhcWeights,
        weight: Tensor,
        eps: float,
        group: int | None,
    ) -> tuple[Tensor, Activations, Tensor]:
        """Adds the last sublayer's `update` to mHC's residual streams [tokens, n, hidden] in place, by its `gates`.

        Returns the next sublayer's normed input, plain and quantised, and that sublayer's float32 gates
        [tokens, n + n * n]: what each stream gets of the output, then [from, to] what the streams get of each other.
        """

    # GEMMs

    def linear(self, x: Activations, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        """x [tokens, in] and weight [out, in] to [tokens, out]."""

    def swiglu(self, x: Activations, gate_up: Weight, dtype: torch.dtype, limit: float | None = None) -> Tensor:
        """silu(gate x) * (up x), with both clamped by `limit`. gate_up [2 * width, in] has the gate's rows first."""

    def linear_plain(self, x: Tensor, weight: Tensor) -> Tensor:
        """`linear` for a weight that is never quantised."""

    def linear_float32(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        """`linear_plain`, never rounded below float32: for the router's logits and the model's."""

    def batched_gemm(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        """x [heads, tokens, k] times weights [heads, k, n], into out [heads, tokens, n]."""

    # Mixture of experts

    def grouped_top_k(self, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Logits [tokens, experts] to int32 expert ids and float32 weights: the best first, then any shared expert.

        The bias changes only which experts are chosen. Ties go to the lower id, so that all ranks agree.
        """

    def routed_experts(
        self,
        x: Activations,
        expert_ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        dtype: torch.dtype,
        shared: Tensor | None = None,
        limit: float | None = None,
    ) -> Tensor:
        """The weighted outputs of each token's experts, plus `shared`: x [tokens, hidden] to [tokens, hidden]."""

    # GQA

    def rope_and_store(
        self,
        qkv: Tensor,
        heads: Heads,
        norms: Tensor | None,
        eps: float,
        cos_sin: Tensor,
        positions: Tensor,
        slot_mapping: Tensor,
        cache: Tensor,
    ) -> Tensor:
        """Returns the rotated queries [tokens, heads, width], and writes the rotated keys and the values to the cache.

        qkv [tokens, (query + 2 key_value) * width]; norms [2, width], for queries and keys; cos_sin [positions,
        rope width], cosines first; cache [pages, page size, 2, key_value, width]. Column i is rotated with column
        i + rope width / 2, and the columns after the rope width are left alone.
        """

    def PagedAttention(
        self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device
    ) -> PlannedAttention:
        """A class in each backend. All layers of a model share one instance."""

    def gqa_decode(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, tokens_per_seq: int) -> Tensor:
        """`PagedAttention` with no plan, for sequences of `tokens_per_seq` tokens whose first names the slot."""

    # MLA

    def store_mla_cache(
        self,
        projected: Tensor,
        query_norm: Tensor,
        eps: float,
        group: int | None,
        cos_sin: Tensor | None,
        slot_mapping: Tensor,
        cache: MlaCache,
    ) -> tuple[Tensor, Activations]:
        """`projected` has for each token the queries' latent, the KV latent, the rope key, and padding.

        Writes the second and third to the cache, unless the slot is negative, and returns the first's norm, plain and
        quantised.
        """

    def rotate_ends(self, q: Tensor, cos_sin: Tensor) -> None:
        """Applies rope to the last columns of each head of q [tokens, heads, width], in place."""

    def absorb_queries(self, q: Tensor, cos_sin: Tensor | None, to_latent: Tensor, out: Tensor) -> None:
        """Takes q [tokens, heads, nope width + rope width] into the latent space, and applies rope to its ends.

        to_latent is [heads, rank, nope width], and out is [heads, tokens, rank + rope width] in either layout.
        """

    def mla_attention(
        self,
        q: Tensor,
        cache: MlaCache,
        metadata: AttentionMetadata,
        selection: Selection | None,
        scale: float,
        to_values: Tensor | None = None,
    ) -> Tensor:
        """Absorbed MLA for the step's first tokens, over all earlier positions or over DSA's `selection`.

        q [heads, tokens, rank + rope width] to weighted sums of latents [heads, tokens, rank].

        With to_values [heads, value width, rank] the result is [heads, tokens, value width], laid out by token. The
        call must then directly follow the `absorb_queries` that made q, since it reads all else while that runs.
        """

    def expanded_attention(
        self, q: Tensor, context: ExpandedKeys, causal: bool, earlier: AttentionPart | None = None
    ) -> AttentionPart:
        """For q [tokens, heads, width]. Causal queries are the context's last tokens.

        The result also covers the keys of `earlier`, which it may overwrite.
        """

    # MLA over a divided cache

    def list_keys(
        self, metadata: AttentionMetadata, selection: Selection, first_token: int, num_tokens: int, held: HeldKeys
    ) -> KeyLists:
        """For some of the step's tokens: those of the keys that `mla_attention` would take that are `held`."""

    def partial_attention(
        self, q: Tensor, cache: MlaCache, metadata: AttentionMetadata, keys: KeyLists, scale: float
    ) -> Tensor:
        """Absorbed MLA of several ranks' heads. It needs `metadata` only for keys that have no slot mapping.

        q [ranks, tokens, heads, rank + rope width] to partial attentions [ranks, tokens, heads, rank + PARTIAL_TAIL].
        """

    def merge_partials(self, partials: Tensor, out: Tensor) -> None:
        """[parts, ..., rank + PARTIAL_TAIL] to the partial attention over all their keys, added in the parts' order."""

    # DSA's indexer. `projected` has for each token its key, with K-pool its gate, and its heads' weights.

    def store_index_keys(
        self,
        projected: Tensor,
        weights: IndexKeyWeights,
        cos_sin: Tensor | None,
        metadata: AttentionMetadata,
        keys: Tensor,
        windows: Tensor | None,
    ) -> None:
        """Writes to keys [pages, pools per page, width] for each token that ends a pool."""

    def index_queries(
        self, q: Tensor, projected: Tensor, cos_sin: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """q [tokens, heads, width] rotated, in `dtype`, and float32 weights [tokens, heads] with any FP8 scales."""

    def index_scores(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Tensor,
        metadata: AttentionMetadata,
        selection: Selection,
        first_token: int,
        scores: Tensor,
        one_sequence: bool,
    ) -> None:
        """Fills scores [tokens, pools] for the step's tokens from `first_token` on. Its width is a multiple of 16.

        Scores are undefined past the complete pools that a token sees, and for a token that needs no selection.
        """

    def select_best(
        self, scores: Tensor, metadata: AttentionMetadata, selection: Selection, first_token: int, page_size: int
    ) -> None:
        """Fills `selection` from `first_token` on with the best pools, by position. Ties go to the earlier one."""

    # KDA. qkv is [tokens, 3 * heads * width], forget and out are [tokens, heads * width], and beta is [tokens, heads].
    # The state is matrices [blocks, heads, value, key], and windows of qkv, which only the last two operations change.

    def kda_decode(
        self,
        qkv: Tensor,
        forget: Tensor,
        beta: Tensor,
        weights: KdaWeights,
        matrices: Tensor,
        windows: Tensor,
        slots: Tensor,
        out: Tensor,
    ) -> None:
        """Advances each of `slots` by one token. Those are the step's first tokens."""

    def kda_chunks(
        self,
        qkv: Tensor,
        forget: Tensor,
        beta: Tensor,
        weights: KdaWeights,
        matrices: Tensor,
        windows: Tensor,
        runs: Runs,
        out: Tensor,
    ) -> None:
        """Advances the sequences of `runs` through their chunks, and writes their checkpoints on the way."""

    def kda_verify(
        self,
        qkv: Tensor,
        forget: Tensor,
        beta: Tensor,
        weights: KdaWeights,
        matrices: Tensor,
        windows: Tensor,
        slots: Tensor,
        tokens_per_seq: int,
        out: Tensor | None,
        counts: Tensor | None,
    ) -> None:
        """For a verify step: sequences of `tokens_per_seq` tokens, of which the first names the slot.

        Without `counts`, it fills `out` and leaves the matrices alone. With it, they advance by so many tokens each.
        """

    def slide_windows(self, x: Tensor, windows: Tensor, slots: Tensor, runs: Runs) -> None:
        """Moves windows [blocks, size, width] past x [tokens, width], and writes them to the checkpoints on the way."""

    def keep_windows(self, x: Tensor, windows: Tensor, slots: Tensor, counts: Tensor) -> None:
        """After a verify step, moves each sequence's window past the first `counts` of its tokens in x."""

    # The vision tower. Its GEMMs are torch's, which need no variant for any number of patches.

    def norm_and_rotate_heads(self, qkv: Tensor, norms: Tensor, eps: float, cos_sin: Tensor) -> Tensor:
        """The RMS-normalised and rotated queries and keys [patches, 2, heads, width] of qkv [patches, 3, heads, width].

        norms is [2, width], and cos_sin float32 [patches, width], cosines first. A head's two halves are partners.
        """

    def image_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each patch attends to all. The operands and the result are [patches, heads, width]."""

    def clamped_swiglu(self, gate_up: Tensor, limit: float) -> Tensor:
        """`swiglu` after its GEMM: from [patches, 2 * width], the gate's columns first, to [patches, width]."""

    # Sampling

    def process_logits(self, logits: Tensor, choices: Tensor, penalties: Tensor, sets: Tensor) -> Tensor:
        """Copies some rows of logits, with a repetition penalty and a mask of allowed tokens.

        `sets` is int32, with a bit for each token id. Each row of choices [outputs, 3] names a row of `logits`, and
        the rows of `sets` with its allowed and its repeated tokens. A negative one means all allowed, or none repeated.
        """

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Sampled:
        """One token for each row of float32 logits. The noise depends only on the slot's seed and the position."""
