"""Brings a checkpoint's layers into the host's page cache just before they are loaded.

A mapped file is read one page fault at a time, which leaves a disk mostly idle. Here threads read long pieces side by
side. The ranks share the cache, so each takes its share of the pieces.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from glm_ray.distributed.group import Group

_PIECE_BYTES = 16 * 2**20
_THREADS = 4

Piece = tuple[Path, int, int]  # file, offset and size


def layer_of(name: str) -> int | None:
    return int(found[1]) if (found := re.search(r"\.layers\.(\d+)\.", name)) else None


def _pieces_by_layer(paths: Iterable[Path]) -> dict[int | None, list[Piece]]:
    stretches: defaultdict[tuple[int | None, Path], list[list[int]]] = defaultdict(list)
    for path in paths:
        with path.open("rb") as file:  # the library has checked the header, and doesn't tell its offsets
            header, base = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
        header.pop("__metadata__", None)
        for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
            own = stretches[layer_of(name), path]
            if own and own[-1][1] == base + start:
                own[-1][1] = base + stop
            else:
                own.append([base + start, base + stop])
    pieces: defaultdict[int | None, list[Piece]] = defaultdict(list)
    for (layer, path), own in stretches.items():
        for start, stop in own:
            pieces[layer] += [(path, at, min(_PIECE_BYTES, stop - at)) for at in range(start, stop, _PIECE_BYTES)]
    return pieces


def _read(piece: Piece) -> None:
    """Without copying it. If this fails, the loader reads it all the same, or says why it can't."""
    path, offset, size = piece
    with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
        os.sendfile(nowhere.fileno(), file.fileno(), offset, size)


class ReadAhead:
    def __init__(self, paths: Iterable[Path], layers: int, group: Group) -> None:
        self._pieces, self._layers, self._group = _pieces_by_layer(paths), layers, group
        self._threads = ThreadPoolExecutor(_THREADS, "read-ahead")

    def reach(self, layer: int) -> None:
        """The loader is at this layer. Only one more is read, so that a small cache still has it when it is needed."""
        for each in range(layer, layer + 1 + (layer + 1 < self._layers)):
            for piece in self._pieces.pop(each, [])[self._group.rank :: self._group.size]:
                self._threads.submit(_read, piece)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
