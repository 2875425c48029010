"""Copies a rank's share of stored tensors to its device, and keeps a checksum of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.distributed.group import Share
from glm_ray.models.loader.stored import Shape, Source, StoredTensor, StoredTensors


class Checksum:
    """A hash of tensors' bytes and their order. It is computed on their device, so the host never waits for it."""

    _MULTIPLIER = 0x2545F4914F6CDD1D  # odd, as the words' factors are, so that no bit is lost when products wrap around
    _WORDS_AT_ONCE = 2**20

    def __init__(self, device: torch.device) -> None:
        self.value = torch.zeros(1, dtype=torch.int64, device=device)
        self._factors = torch.arange(1, 2 * self._WORDS_AT_ONCE, 2, device=device)

    def add(self, tensor: Tensor) -> None:
        data = tensor.to(self.value.device).reshape(-1).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = functional.pad(data, (0, 8 - len(data) % 8))
        for words in data.view(torch.int64).split(self._WORDS_AT_ONCE):
            self.value.mul_(self._MULTIPLIER).add_((words * self._factors[: len(words)]).sum())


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

    def read_share(self, tensor: StoredTensor, shares: Sequence[Share]) -> Tensor:
        """This rank's share of each axis, padded with zeros, in the stored dtype."""
        # A share that is all padding lies past the tensor's end, so it reads the last index and drops it.
        values = tensor.read(tuple(slice(min(share.start, share.stop - 1), share.stop) for share in shares))
        filled = tuple(slice(share.stop - share.start) for share in shares)
        padded = torch.zeros([share.size for share in shares], dtype=values.dtype, device=self.device)
        padded[filled] = values[filled]
        return self._add_to_checksum(padded)

    def read_scales(self, tensor: StoredTensor) -> Tensor:
        """All of a small tensor, in float32."""
        return self._add_to_checksum(tensor.read().float().to(self.device))

    def _add_to_checksum(self, tensor: Tensor) -> Tensor:
        if self.checksum:
            self.checksum.add(tensor)
        return tensor
