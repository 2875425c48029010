"""The last few tokens of each sequence, kept from one step to the next."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import Runs


def slide_windows(x: Tensor, windows: Tensor, slots: Tensor, runs: Runs) -> None:
    """Move windows [blocks, size, width] past the tokens of x, and write them to the checkpoints on the way."""
    singles, size = slots[: runs.singles], windows.shape[1]
    windows[singles] = torch.cat([windows[singles, 1:], x[: runs.singles, None]], 1)
    for slot, first_segment, stop_segment in runs.sequences.tolist():
        window = windows[slot]
        for first, stop, _, block in runs.segments[first_segment:stop_segment].tolist():
            windows[block] = window = torch.cat([window, x[first:stop]])[-size:]


def keep_windows(x: Tensor, windows: Tensor, slots: Tensor, counts: Tensor) -> None:
    """Sequences have equally many tokens of x and of `slots`. Move each one's window past its first `counts`."""
    for tokens, sequence_slots, count in zip(x.chunk(len(counts)), slots.chunk(len(counts)), counts, strict=True):
        windows[sequence_slots[0]] = torch.cat([windows[sequence_slots[0]], tokens[:count]])[-windows.shape[1] :]
