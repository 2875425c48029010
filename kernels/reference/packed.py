"""Packed weights: from their bytes to their codes and values, and back."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import Weight

E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of codes 0 to 7. Bit 3 is the sign


def unpack(packed: Tensor, bits: int) -> Tensor:
    """From bytes [..., count] to uint8 codes. The earlier of two takes the lower bits."""
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    return codes.contiguous() if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def dequantise_packed(weight: Weight) -> Tensor:
    """The float32 matrix [out, in] that it stands for."""
    assert weight.scale is not None
    codes = unpack(weight.values, weight.bits).unflatten(1, (len(weight.scale), -1))
    if weight.code == "e2m1":
        magnitudes = torch.tensor(E2M1_MAGNITUDES, device=codes.device)
        numbers = torch.cat([magnitudes, -magnitudes])[codes.int()]
    else:
        numbers = codes.float() - (2 ** (weight.bits - 1) if weight.zeros is None else weight.zeros.T[..., None])
    scale = (weight.scale.float() - 127).exp2() if weight.scale.dtype == torch.uint8 else weight.scale.float()
    matrix = (numbers * scale.T[..., None]).flatten(1)
    if weight.outer_scale is not None:
        matrix *= weight.outer_scale.repeat_interleave(weight.outer_rows)[:, None]
    return matrix
