"""Kimi Delta Attention (KDA): each head's state is a matrix from keys to values.

The matrix decays channel by channel, and each token corrects it by the delta rule. Short convolutions come before
q, k and v, so their last inputs are state too. Published checkpoints keep all of KDA's weights in 16 bits.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.config.model_config import HybridConfig
from glm_ray.distributed.group import Share
from glm_ray.distributed.sharding import CachedHeads
from glm_ray.integers import round_up
from glm_ray.kernels.interface import KdaWeights
from glm_ray.models.interface import Batch, BuildContext, RecurrentStateSpec
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.halves import Gathered, Half, split_in_halves
from glm_ray.models.layers.linear import Normed, PlainInputLinear
from glm_ray.models.layers.recurrent import RecurrentPlan
from glm_ray.models.quantization.interface import Matrix

_OUTPUT_ALIGNMENT = 8  # cuBLAS is slow if the output's rows don't start at multiples of 16 bytes


class _State(NamedTuple):
    matrices: Tensor  # [blocks, heads, value width, key width] float32
    windows: Tensor  # [blocks, taps - 1, 3 * heads * head width]
    slots: Tensor  # [tokens] the block of each token's sequence


class KdaAttention:
    input_group = None

    def __init__(self, context: BuildContext[HybridConfig], prefix: str, layer: int, plan: RecurrentPlan) -> None:
        config, loader = context.config, context.loader
        shapes, head_width, taps = (
            config.attention_matrices(layer),
            config.linear_head_dim,
            config.linear_conv_kernel_dim,
        )
        heads = context.group.share(config.linear_num_heads)
        channels, all_channels = heads.times(head_width), config.linear_num_heads * head_width
        self._ops = context.ops
        self._plan = plan
        self._eps = config.rms_norm_eps

        def load(name: str, rows: Share | None = None) -> Tensor:
            return loader.dequantised(f"{prefix}.{name}.weight", shapes[name], rows)

        def load_as_stored(name: str, rows: Share | None = None, columns: Share | None = None) -> Matrix:
            return loader.matrix(f"{prefix}.{name}.weight", shapes[name], rows, columns)

        qkv = loader.concatenate([load_as_stored(f"{name}_proj", rows=channels) for name in "qkv"])
        self._qkv_proj = PlainInputLinear(context, qkv)
        # The forget and output gates have a low rank. One GEMM does their first halves, and each head's beta.
        padded_heads = heads._replace(size=round_up(heads.size, _OUTPUT_ALIGNMENT))
        beta_proj = load("b_proj", rows=padded_heads)
        self._gates_down_proj = torch.cat([load("f_a_proj"), load("g_a_proj"), beta_proj])
        self._gates_down_widths = [head_width, head_width, heads.size, padded_heads.size - heads.size]
        self._forget_up_proj = load("f_b_proj", rows=channels)
        self._gate_up_proj = load("g_b_proj", rows=channels)
        self._o_proj = PlainInputLinear(context, load_as_stored("o_proj", columns=channels))
        self._o_norm = loader.vector(f"{prefix}.o_norm.weight", head_width)
        filters = [
            loader.float32(f"{prefix}.{name}_conv1d.weight", (all_channels, 1, taps), channels) for name in "qkv"
        ]
        self._weights = KdaWeights(
            torch.cat(filters)[:, 0].T.contiguous(),
            loader.float32(f"{prefix}.dt_bias", (all_channels,), channels),
            loader.float32(f"{prefix}.A_log", (config.linear_num_heads,), heads).exp(),
            config.linear_lower_bound,
        )
        self._matrices_name = f"{prefix}.matrix"
        self._windows_name = f"{prefix}.convolution_window"
        matrices, windows = CachedHeads(heads, head_width**2), CachedHeads(heads, head_width)
        self.cache = [
            RecurrentStateSpec(self._matrices_name, (heads.size, head_width, head_width), torch.float32, matrices),
            RecurrentStateSpec(self._windows_name, (taps - 1, 3 * channels.size), context.dtype, windows),
        ]

    def __call__(self, x: Normed, batch: Batch, cross_layer: CrossLayerState) -> Tensor:
        return self.project_attended(self._attend(batch, *self._project(x.plain)))

    def prepare_share(self, x: Normed) -> Gathered:
        return [x.plain]

    def attend_in_halves(self, halves: Sequence[Half], batch: Batch, cross_layer: CrossLayerState) -> Iterable[Tensor]:
        qkv, gates = map(torch.cat, zip(*(self._project(*half.receive()) for half in halves), strict=True))
        return split_in_halves(self._attend(batch, qkv, gates), halves)

    def project_attended(self, attended: Tensor) -> Tensor:
        return self._o_proj.apply(attended)  # [tokens, hidden]

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """qkv [tokens, 3 * heads * head width], and the first halves of the gates."""
        return self._qkv_proj.apply(x), self._ops.linear_plain(x, self._gates_down_proj)

    def _attend(self, batch: Batch, qkv: Tensor, gates: Tensor) -> Tensor:
        state = _State(batch.caches[self._matrices_name], batch.caches[self._windows_name], batch.metadata.slots)
        forget, gate, beta, _ = gates.split(self._gates_down_widths, 1)
        recur = partial(self._advance, state)
        # Both the forget gate and the output are [tokens, heads * head width], and beta is [tokens, heads].
        output = batch.outside_graph(recur, qkv, torch.mm(forget, self._forget_up_proj.T), beta.sigmoid())
        return self._ops.gated_norm(output, torch.mm(gate, self._gate_up_proj.T), self._o_norm, self._eps)

    def _advance(self, state: _State, qkv: Tensor, forget: Tensor, beta: Tensor) -> Tensor:
        """Compute the outputs, and take the state past these tokens."""
        ops, runs, output = self._ops, self._plan.runs, torch.empty_like(forget)
        matrices, windows, slots = state
        if self._plan.verified_tokens:
            self._verify(state, output, *map(self._plan.verified_part, (qkv, forget, beta)))
        if runs.singles:
            ops.kda_decode(qkv, forget, beta, self._weights, matrices, windows, slots[: runs.singles], output)
        if len(runs.sequences):
            ops.kda_chunks(qkv, forget, beta, self._weights, matrices, windows, runs, output)
        if self._plan.has_runs:
            ops.slide_windows(qkv, windows, slots, runs)
        return output

    def _verify(self, state: _State, output: Tensor, qkv: Tensor, forget: Tensor, beta: Tensor) -> None:
        """Compute the outputs and leave the state alone. Later, take it through the tokens that were accepted."""
        ops, plan = self._ops, self._plan
        matrices, windows, slots = state.matrices, state.windows, plan.verified_slots(state.slots)
        run = partial(ops.kda_verify, qkv, forget, beta, self._weights, matrices, windows, slots, plan.tokens_per_seq)
        run(output[: len(qkv)], None)
        plan.when_kept(run, None)
        plan.when_kept(ops.keep_windows, qkv, windows, slots)
