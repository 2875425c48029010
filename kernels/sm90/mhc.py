"""Launches mhc_mix.cu."""

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import MhcWeights
from glm_ray.kernels.runtime.nvrtc import Kernel
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES

_MIN_TOKENS = 1024  # every cluster first fetches the whole projection
_BLOCK_COLUMNS, _MAX_BLOCKS = 1024, 8
_kernel = Kernel("mhc_mix", uses_pdl=True, is_persistent=True)


def suits(streams: Tensor, group: int | None) -> bool:
    tokens, _, hidden = streams.shape
    is_whole = hidden % _BLOCK_COLUMNS == 0 and hidden // _BLOCK_COLUMNS <= _MAX_BLOCKS and group in (None, 128)
    return _kernel.runs_on(streams.device) and streams.dtype == torch.bfloat16 and is_whole and tokens >= _MIN_TOKENS


def mix(
    streams: Tensor,
    update: Tensor | None,
    gates: Tensor | None,
    connection: MhcWeights,
    logits: Tensor,
    normed: tuple[Tensor | None, ...],
    eps: float,
) -> None:
    """`normed` has the tensors of a `NormOutputs`."""
    tokens, blocks = len(streams), streams.shape[2] // _BLOCK_COLUMNS
    _kernel(
        (blocks * cdiv(tokens, 8), 1),
        ALL_SHARED_BYTES,
        (streams, update, gates, connection.projection, connection.scale, connection.base, logits, *normed),
        (tokens, float(connection.eps), float(eps)),
        BLOCKS=blocks,
        UPDATES=update is not None,
        QUANTISES=normed[-1] is not None,
    )
