"""The inputs of each sequence's last few tokens, kept from one step to the next."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import Runs


def slide_windows(x: Tensor, windows: Tensor, slots: Tensor, runs: Runs) -> None:
    singles, size = slots[: runs.singles], windows.shape[1]
    windows[singles] = torch.cat([windows[singles, 1:], x[: runs.singles, None]], 1)
    for slot, first_segment, stop_segment in runs.sequences.tolist():
        window = windows[slot]
        for first, stop, _, block in runs.segments[first_segment:stop_segment].tolist():
            windows[block] = window = torch.cat([window, x[first:stop]])[-size:]


def keep_windows(x: Tensor, windows: Tensor, slots: Tensor, counts: Tensor) -> None:
    for tokens, sequence_slots, count in zip(x.chunk(len(counts)), slots.chunk(len(counts)), counts, strict=True):
        windows[sequence_slots[0]] = torch.cat([windows[sequence_slots[0]], tokens[:count]])[-windows.shape[1] :]
