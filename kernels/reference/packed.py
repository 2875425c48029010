"""Packed weights: from their bytes to their codes and values, and back."""

from functools import cache

import torch
from torch import Tensor

from glm_ray.kernels.interface import Weight

E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of codes 0 to 7. Bit 3 is the sign
# A `Weight` has eight E2M1 codes in a 32-bit word, with their bits scattered so that a GPU makes bf16 of them in few
# instructions. These are the places of the first four codes' bits. The next four's are 16 further round.
_E2M1_PLACES = (6, 7, 8, 15, 9, 10, 11, 18, 12, 13, 14, 21, 3, 4, 0, 1)
_SCATTERING = (*_E2M1_PLACES, *((place + 16) % 32 for place in _E2M1_PLACES))
_GATHERING = tuple(map(_SCATTERING.index, range(32)))


def unpack(packed: Tensor, bits: int) -> Tensor:
    """From bytes [..., count] to uint8 codes. The earlier of two takes the lower bits."""
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    return codes.contiguous() if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def scatter_e2m1(packed: Tensor) -> Tensor:
    """From bytes as `pack` makes them to those of a `Weight`."""
    return _move_bits(packed, _SCATTERING)


def _move_bits(packed: Tensor, places: tuple[int, ...]) -> Tensor:
    if packed.is_meta:
        return packed
    low, high = _moved_halves(places, packed.device)
    halves = packed.clone(memory_format=torch.contiguous_format).view(torch.int16)
    return (low[halves[..., 0::2].int()] | high[halves[..., 1::2].int()]).view(torch.uint8)


@cache
def _moved_halves(places: tuple[int, ...], device: torch.device) -> Tensor:
    """[2, 2**16]: what each value of a word's lower half, and of its upper half, becomes."""
    bits = torch.arange(2**16)[:, None] >> torch.arange(16) & 1
    return (bits << torch.tensor(places).view(2, 1, 16)).sum(2).to(device, torch.int32)


def dequantise_packed(weight: Weight) -> Tensor:
    """The float32 matrix [out, in] that it stands for."""
    assert weight.scale is not None
    packed = _move_bits(weight.values, _GATHERING) if weight.code == "e2m1" else weight.values
    codes = unpack(packed, weight.bits).unflatten(1, (len(weight.scale), -1))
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
