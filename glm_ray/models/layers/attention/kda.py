"""Kimi delta attention: each head keeps a matrix from keys to values, which decays by channel and is corrected by
each token. Published checkpoints keep all of it in 16 bits.
"""

from functools import partial

import torch
from torch import Tensor

from glm_ray.config.model_config import HybridConfig
from glm_ray.distributed.group import Share
from glm_ray.kernels.interface import Activations, KdaWeights
from glm_ray.models.interface import Batch, Parts, RecurrentStateSpec
from glm_ray.models.layers.recurrent import RunPlan

_ROW_ALIGNMENT = 8  # cuBLAS is slow on rows that don't start at a multiple of 16 bytes


class KdaAttention:
    input_group = None

    def __init__(self, parts: Parts[HybridConfig], prefix: str, layer: int, runs: RunPlan) -> None:
        config, loader = parts.config, parts.loader
        shapes, width, taps = config.attention_matrices(layer), config.linear_head_dim, config.linear_conv_kernel_dim
        heads, all_channels = parts.group.share(config.linear_num_heads), config.linear_num_heads * width
        channels = heads.times(width)
        self._ops, self._runs, self._eps = parts.ops, runs, config.rms_norm_eps

        def matrix(name: str, rows: Share | None = None, columns: Share | None = None) -> Tensor:
            return loader.plain_matrix(f"{prefix}.{name}_proj.weight", shapes[f"{name}_proj"], rows, columns)

        self._qkv = torch.cat([matrix(name, rows=channels) for name in "qkv"])
        padding = -heads.size % _ROW_ALIGNMENT
        rates = matrix("b", rows=heads._replace(size=heads.size + padding))
        self._narrow = torch.cat([matrix("f_a"), matrix("g_a"), rates])
        self._narrow_widths = [width, width, heads.size, padding]
        self._forget, self._gate = matrix("f_b", rows=channels), matrix("g_b", rows=channels)
        self._out = matrix("o", columns=channels)
        self._norm = loader.vector(f"{prefix}.o_norm.weight", width)
        filters = [loader.float32(f"{prefix}.{x}_conv1d.weight", (all_channels, 1, taps), channels) for x in "qkv"]
        self._weights = KdaWeights(
            torch.cat(filters)[:, 0].T.contiguous(),
            loader.float32(f"{prefix}.dt_bias", (all_channels,), channels),
            loader.float32(f"{prefix}.A_log", (config.linear_num_heads,), heads).exp(),
            config.linear_lower_bound,
        )
        self.cache = [
            RecurrentStateSpec(f"{prefix}.matrix", (heads.size, width, width), torch.float32),  # by value, then key
            RecurrentStateSpec(f"{prefix}.convolution_window", (taps - 1, 3 * channels.size), loader.dtype),
        ]

    def __call__(self, plain: Tensor, x: Activations, batch: Batch) -> Tensor:
        matrices, windows = (batch.caches[state.name] for state in self.cache)
        qkv = self._ops.linear_plain(plain, self._qkv)  # [rows, 3 * heads * width]
        forget, gate, rate, _ = self._ops.linear_plain(plain, self._narrow).split(self._narrow_widths, 1)
        state = matrices, windows, batch.metadata.slots
        recur = partial(self._try, batch, *state) if batch.is_verify_step else partial(self._recur, *state)
        out = batch.outside_graph(recur, qkv, torch.mm(forget, self._forget.T), rate.sigmoid())
        gated = self._ops.gated_norm(out, torch.mm(gate, self._gate.T), self._norm, self._eps)
        return self._ops.linear_plain(gated, self._out)

    def _try(
        self, batch: Batch, matrices: Tensor, windows: Tensor, slots: Tensor, qkv: Tensor, forget: Tensor, beta: Tensor
    ) -> Tensor:
        ops, out = self._ops, torch.empty_like(forget)
        run = partial(ops.kda_verify, qkv, forget, beta, self._weights, matrices, windows, slots, batch.tokens_per_seq)
        run(out, None)
        batch.when_kept(partial(run, None))
        batch.when_kept(partial(ops.keep_windows, qkv, windows, slots))
        return out

    def _recur(
        self, matrices: Tensor, windows: Tensor, slots: Tensor, qkv: Tensor, forget: Tensor, beta: Tensor
    ) -> Tensor:
        runs, out = self._runs.current, torch.empty_like(forget)
        if runs.singles:
            self._ops.kda_decode(qkv, forget, beta, self._weights, matrices, windows, slots[: runs.singles], out)
        if len(runs.sequences):
            self._ops.kda_chunks(qkv, forget, beta, self._weights, matrices, windows, runs, out)
        self._ops.slide_windows(qkv, windows, slots, runs)
        return out
