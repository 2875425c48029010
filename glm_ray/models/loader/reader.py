"""Copies a rank's share of stored tensors to its device, and keeps a checksum of them.

Tensors of one shape and dtype are read together, and come stacked on a first axis. A checkpoint has tens of thousands
of experts' tensors, and so the work on the device is launched once for many.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.distributed.group import Share
from glm_ray.models.loader.staging import Staging
from glm_ray.models.loader.stored import TORCH_DTYPES, Region, Shape, Source, StoredTensor, StoredTensors


class Checksum:
    """A hash of tensors' bytes and their order. It is computed on their device, so the host never waits for it.

    It is the same however many are read together.
    """

    _MULTIPLIER = 0x2545F4914F6CDD1D  # odd, as the words' factors are, so that no bit is lost when products wrap around
    _WORDS_AT_ONCE = 2**20

    def __init__(self, device: torch.device) -> None:
        self.value = torch.zeros(1, dtype=torch.int64, device=device)
        self._factors = torch.arange(1, 2 * self._WORDS_AT_ONCE, 2, device=device)
        self._sums: list[Tensor] = []

    def add(self, stacked: Tensor) -> None:
        data = stacked.reshape(len(stacked), -1).view(torch.uint8)
        if data.shape[1] % 8:
            data = functional.pad(data, (0, -data.shape[1] % 8))
        for words in data.view(torch.int64).split(self._WORDS_AT_ONCE, 1):
            factors = self._factors[: words.shape[1]]
            self._sums.append((words * factors).sum(1) if words.is_cuda else words @ factors)  # CUDA has no such GEMV

    def end_batch(self) -> None:
        """The stacks since the last call count in this order: the first tensor of each, then the second, and so on."""
        terms = torch.cat([self.value, torch.stack(self._sums, 1).flatten()])
        self._sums.clear()
        powers = torch.full_like(terms, self._MULTIPLIER)
        powers[:1].fill_(1)
        self.value.copy_((terms * powers.cumprod(0).flip(0)).sum())


@dataclass
class TensorReader:
    source: Source
    device: torch.device
    dtype: torch.dtype  # the model's
    on_weight: Callable[[str], None]  # called with each weight's name, before it is read
    checksum: Checksum | None = None

    def tensors_for(self, name: str, shape: Shape) -> StoredTensors:
        self.on_weight(name)
        return self.source.tensors_for(name, shape)

    def read_share(self, tensors: Sequence[StoredTensor], shares: Sequence[Share]) -> Tensor:
        """This rank's share of each axis, padded with zeros, in the stored dtype."""
        values = self._read(tensors, tuple(slice(share.start, share.stop) for share in shares))
        padded_shape = (len(tensors), *(share.size for share in shares))
        if values.shape != padded_shape:
            padded = values.new_zeros(padded_shape)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        return self._add_to_checksum(values)

    def read_scales(self, tensors: Sequence[StoredTensor]) -> Tensor:
        """All of small tensors, in float32."""
        return self._add_to_checksum(self._read(tensors).float())

    def end_batch(self) -> None:
        """Call it once all the tensors of the weights that are read together have been read."""
        if self.checksum:
            self.checksum.end_batch()

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self.device)

    def _read(self, tensors: Sequence[StoredTensor], region: Region | None = None) -> Tensor:
        views = [tensor.view(region) for tensor in tensors]
        if not isinstance(views[0], np.ndarray):
            return torch.stack(views).to(self.device)
        values = torch.empty((len(views), *views[0].shape), dtype=TORCH_DTYPES[tensors[0].dtype], device=self.device)
        if values.numel():
            self._staging.copy(views, values)
        return values

    def _add_to_checksum(self, stacked: Tensor) -> Tensor:
        if self.checksum:
            self.checksum.add(stacked)
        return stacked
