"""Brings a checkpoint's layers into the host's page cache just before they are loaded.

A mapped file is read one page fault at a time, which leaves a disk mostly idle. Here threads read long pieces side by
side. The ranks share the cache, so each takes its share of the pieces.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from glm_ray.distributed.group import Group
from glm_ray.models.loader.files import read_header
from glm_ray.models.loader.stage_tensors import layer_of

_PIECE_BYTES = 16 * 2**20
_THREADS = 4


class Piece(NamedTuple):
    path: Path
    offset: int
    size_bytes: int


def _byte_ranges_by_layer(path: Path) -> dict[int | None, list[range]]:
    """Where each layer's tensors lie in the file. Neighbours make one range."""
    header = read_header(path)
    by_layer: defaultdict[int | None, list[range]] = defaultdict(list)
    for offsets, name in sorted((entry.data_offsets, name) for name, entry in header.entries.items()):
        start, stop = (header.data_start + offset for offset in offsets)
        ranges = by_layer[layer_of(name)]
        if ranges and ranges[-1].stop == start:
            start = ranges.pop().start
        ranges.append(range(start, stop))
    return by_layer


def _pieces_by_layer(paths: Iterable[Path]) -> dict[int | None, list[Piece]]:
    pieces: defaultdict[int | None, list[Piece]] = defaultdict(list)
    for path in paths:
        for layer, ranges in _byte_ranges_by_layer(path).items():
            for byte_range in ranges:
                for offset in byte_range[::_PIECE_BYTES]:
                    pieces[layer].append(Piece(path, offset, min(_PIECE_BYTES, byte_range.stop - offset)))
    return pieces


def _read(piece: Piece) -> None:
    """The bytes are not copied. If this fails, the loader reads them all the same, or says why it can't."""
    with piece.path.open("rb") as file, open(os.devnull, "wb") as nowhere:
        os.sendfile(nowhere.fileno(), file.fileno(), piece.offset, piece.size_bytes)


class ReadAhead:
    def __init__(self, paths: Iterable[Path], num_layers: int, group: Group) -> None:
        self._unread = _pieces_by_layer(paths)
        self._num_layers = num_layers
        self._group = group
        self._threads = ThreadPoolExecutor(_THREADS, "read-ahead")

    def reach(self, layer: int) -> None:
        """The loader is at this layer. Only one more is read, so that a small cache still has it when it is needed."""
        self._start_reading(layer)
        if layer + 1 < self._num_layers:
            self._start_reading(layer + 1)

    def _start_reading(self, layer: int) -> None:
        for piece in self._unread.pop(layer, [])[self._group.rank :: self._group.size]:
            self._threads.submit(_read, piece)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
