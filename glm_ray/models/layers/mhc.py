"""Manifold-constrained hyper-connections (mHC): several residual streams in place of one.

Before each sublayer, gates are computed from the streams. They say how the sublayer reads the streams, how much of its
output each stream gets, and how the streams mix with each other meanwhile.
"""

import math

import torch
from torch import Tensor

from glm_ray.config.model_config import HybridConfig
from glm_ray.kernels.interface import MhcWeights
from glm_ray.models.interface import ActivationSpec, BuildContext
from glm_ray.models.layers.linear import Normed
from glm_ray.models.layers.residual import Connection, Residual, RmsNorm, Sublayer


class MhcResidual:
    def __init__(self, num_streams: int) -> None:
        self._num_streams = num_streams
        self._loaded: list[MhcWeights] = []

    def start(self, embeddings: Tensor) -> Residual:
        return Residual(embeddings[:, None].repeat(1, self._num_streams, 1))  # [tokens, streams, hidden]

    def hand_over(self, residual: Residual) -> list[Tensor]:
        """The last output crosses as it is, since only the next connection's kernel can add it."""
        assert residual.output is not None and residual.gates is not None
        return [residual.hidden, residual.output, residual.gates]

    def activation_specs(self, context: BuildContext) -> list[ActivationSpec]:
        streams, width = self._num_streams, context.config.hidden_size
        return [
            ActivationSpec((streams, width), context.dtype),
            ActivationSpec((width,), context.dtype),
            ActivationSpec((streams + streams**2,), torch.float32),
        ]

    def load_connection(
        self, context: BuildContext[HybridConfig], layer_prefix: str, sublayer: Sublayer, norm: RmsNorm
    ) -> Connection:
        config, loader, streams = context.config, context.loader, self._num_streams
        prefix = f"{layer_prefix}.hc_{sublayer}"
        gate_counts = [streams, streams, streams**2]  # for reading, writing and mixing; each kind has one scale
        scales = loader.float32(f"{prefix}_scale", (len(gate_counts),))
        weights = MhcWeights(
            loader.dequantised(f"{prefix}_fn", (sum(gate_counts), streams * config.hidden_size)),
            torch.cat([scale.expand(count) for scale, count in zip(scales, gate_counts, strict=True)]),
            loader.float32(f"{prefix}_base", (sum(gate_counts),)),
            config.hc_eps,
            config.hc_sinkhorn_iters,
        )
        self._loaded.append(weights)
        return _MhcConnection(context, weights, norm)

    def load_output_connection(self, context: BuildContext, norm: RmsNorm) -> Connection:
        """The output head reads the mean of the streams, so its gates are constant.

        Their scale is zero, so any layer's projection will do, and the sigmoid of their base is 1 / streams.
        """
        borrowed = self._loaded[0]
        scale = torch.zeros_like(borrowed.scale)
        base = torch.full_like(borrowed.base, -math.log(self._num_streams - 1))
        return _MhcConnection(context, MhcWeights(borrowed.projection, scale, base, 0.0, 1), norm)


class _MhcConnection:
    def __init__(self, context: BuildContext, weights: MhcWeights, norm: RmsNorm) -> None:
        self._ops = context.ops
        self._weights = weights
        self._norm = norm

    def add_norm(self, residual: Residual, input_group: int | None) -> Normed:
        output = residual.take_output()
        plain, quantised, residual.gates = self._ops.mhc_mix(
            residual.hidden, output, residual.gates, self._weights, self._norm.weight, self._norm.eps, input_group
        )
        return Normed(plain, quantised)
