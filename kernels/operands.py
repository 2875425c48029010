"""What the kernels and their twins take and return."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-10  # gives an all-zero group a scale that can be divided by


@dataclass(frozen=True)
class Weight:
    """A matrix [out, in], or one per expert [experts, out, in].

    FP8 values come with a grid of float32 scales that tiles the matrix exactly: [out, 1] for per-channel
    checkpoints, [out / 128, in / 128] or finer for block ones. The real weight is value times scale.
    """

    values: Tensor
    scale: Tensor | None = None
    input_group: int | None = None  # input columns that share one FP8 scale; None: inputs stay as they are

    @property
    def block(self) -> tuple[int, int]:
        """Rows and columns that one scale covers."""
        assert self.scale is not None
        return self.values.shape[-2] // self.scale.shape[-2], self.values.shape[-1] // self.scale.shape[-1]


class Rows(NamedTuple):
    """Activations [rows, width]; FP8 ones come with float32 scales [rows, width / group]."""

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


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads."""

    query: int
    key_value: int
    width: int


@dataclass(frozen=True)
class Spans:
    """Where the sequences of a step lie, on the host. Sequences with one row come first."""

    row_counts: np.ndarray  # [sequences] rows in this step
    lengths: np.ndarray  # [sequences] tokens in the cache once this step has written its own
    pages: np.ndarray  # [sequences, most pages]; entries past a sequence's length mean nothing
    page_size: int
    graphed: bool = False  # attention is part of a CUDA graph of this many single rows


class SamplingTable(NamedTuple):
    """Each slot's sampling settings."""

    floats: Tensor  # [slots, 3] float32: temperature (0: greedy), top_p, min_p
    integers: Tensor  # [slots, 3] int32: top_k (0: all), and the seed's two halves


class Sampled(NamedTuple):
    token_ids: Tensor  # [rows] int32
    normalisers: Tensor  # [rows] float32: a logit minus this is its log-probability


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
