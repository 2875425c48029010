"""A decode rank's staging memory, in which it turns shards of prefill's layout into shards of its own pool's.

Heads and interleaved positions lie in runs of a few hundred bytes, far too many for a descriptor each. So a shard is
read whole, and rearranged here by one strided copy for each array and pair of shards, for all its pages and layers.
The copies allocate nothing, and run on a stream of their own.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import product

import torch
from torch import Tensor

from glm_ray.ipc.kv_transfer import Array, Units
from glm_ray.kv_transfer.pieces import MAX_PIECE_ROWS, Piece, Staged

_NUM_BUFFERS = 4  # so that some pieces are read while others are rearranged or passed on
_WORD = torch.int64
_ROWS_BYTES = MAX_PIECE_ROWS * _WORD.itemsize
_ALIGNMENT_BYTES = 128


class Staging:
    """Each buffer is followed by the numbers of its piece's rows. `pools` are the cache's."""

    def __init__(self, pools: list[Tensor], size_bytes: int) -> None:
        device, stride = pools[0].device, size_bytes // _NUM_BUFFERS // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES
        self.buffer_starts = [index * stride for index in range(_NUM_BUFFERS)]
        self.buffer_bytes = stride - _ROWS_BYTES
        self._pools = pools
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        is_pinned = self._stream is not None
        self._host_rows = {
            start: torch.zeros(MAX_PIECE_ROWS, dtype=_WORD, pin_memory=is_pinned) for start in self.buffer_starts
        }
        # torch keeps memory by stream. On the steps' stream, this would be cut from the arena that is cached for them.
        with self._on_own_stream():
            self.memory = torch.empty(_NUM_BUFFERS * stride, dtype=torch.uint8, device=device)
            if self._stream:
                self._load_kernels()
                self._stream.synchronize()

    def start_resharding(self, piece: Piece, buffer_start: int) -> torch.cuda.Event | None:
        """Makes the piece's outputs from its inputs, and puts this rank's own in their pool."""
        with self._on_own_stream():
            for output in piece.outputs:
                self._assemble(output, piece.inputs, len(piece.rows))
            rows = self._upload(piece.rows, buffer_start)
            for section, start in piece.own_outputs:
                staged = self.memory[start : start + len(rows) * section.size_bytes].view(len(rows), -1)
                in_pool = self._pools[section.pool][:, section.offset : section.offset + section.size_bytes]
                in_pool.view(_WORD).index_copy_(0, rows, staged.view(_WORD))
        return self._stream.record_event() if self._stream else None

    def is_done(self, event: torch.cuda.Event | None) -> bool:
        return event is None or event.query()

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _assemble(self, output: Staged, inputs: list[Staged], num_rows: int) -> None:
        section, start = output
        if len(section.units.held) < section.units.capacity:
            self.memory[start : start + num_rows * section.size_bytes].zero_()
        for source, index in product(inputs, range(len(section.arrays))):
            if slices := _common_units(source.section.units, section.units):
                values = self._view(source, source.section.arrays[index], num_rows)[:, :, slices[0]]
                self._view(output, section.arrays[index], num_rows)[:, :, slices[1]].copy_(values)

    def _view(self, staged: Staged, array: Array, num_rows: int) -> Tensor:
        """[rows * layers, repeats, units, words of a unit]"""
        section, word = staged.section, torch.uint8 if array.unit_bytes % _WORD.itemsize else _WORD
        capacity, unit = section.units.capacity, array.unit_bytes // word.itemsize
        return self.memory.view(word).as_strided(
            (num_rows * section.num_layers, array.repeats, capacity, unit),
            (section.layer_bytes // word.itemsize, capacity * unit, unit, 1),
            (staged.start + array.offset) // word.itemsize,
        )

    def _upload(self, rows: list[int], buffer_start: int) -> Tensor:
        on_host, start = self._host_rows[buffer_start][: len(rows)], buffer_start + self.buffer_bytes
        on_host.numpy()[:] = rows
        return self.memory[start : start + on_host.nbytes].view(_WORD).copy_(on_host, non_blocking=True)

    def _load_kernels(self) -> None:
        """CUDA loads a kernel at its first launch, and may wait for the whole GPU to do so."""
        self.memory.zero_()
        source, target = self.memory[: 2 * 32 * 32].view(2, 32, 32)
        for word in (torch.uint8, _WORD):
            target.view(word)[:, ::2].copy_(source.view(word)[:, ::2])
        target.view(_WORD)[:, :2].index_copy_(0, self._upload([0, 1], 0), source.view(_WORD)[:2, :2])


@cache
def _common_units(one: Units, other: Units) -> tuple[slice, slice] | None:
    """Where each of the two has the units that both hold."""
    common = [unit for unit in one.held if unit in other.held]
    if not common:
        return None
    step = common[1] - common[0] if len(common) > 1 else one.step * other.step

    def place(held: range) -> slice:
        return slice(held.index(common[0]), held.index(common[-1]) + 1, step // held.step)

    return place(one.held), place(other.held)
