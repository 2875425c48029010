"""Takes several of the host's arrays to the device in one copy."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from glm_ray.integers import round_up

_ALIGNMENT_BYTES = 16  # Triton would compile another variant of a kernel for a tensor that starts elsewhere
_DTYPES = {np.int32: torch.int32, np.int64: torch.int64, np.float32: torch.float32}


def upload_together(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    """As `upload` for each, but they share their memory on the device."""
    *starts, total_bytes = accumulate((round_up(array.nbytes, _ALIGNMENT_BYTES) for array in arrays), initial=0)
    staged = torch.empty(total_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    # NumPy fills it, because torch would wake a thread on every core for more than 32,768 elements.
    staged_bytes = staged.numpy()
    for start, array in zip(starts, arrays, strict=True):
        np.ndarray(array.shape, array.dtype, staged_bytes, start)[...] = array
    on_device = staged.to(device, non_blocking=True)
    return [
        on_device[start : start + array.nbytes].view(_DTYPES[array.dtype.type]).view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]
