"""Cuts a Reshard into pieces that fit a staging buffer, and lays each out in one. No torch.

A buffer has the piece's inputs and then its outputs, each as an array [rows, layers, bytes of a layer].
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from glm_ray.ipc.kv_transfer import STAGING, Pull, Reshard, Section, Strip

MAX_PIECE_ROWS = 1024


class Staged(NamedTuple):
    section: Section
    start: int  # in the staging memory


class Piece:
    def __init__(self, order: Reshard, buffer_start: int) -> None:
        """`order` is from `cut`."""
        self._order, self.rows = order, order.local_rows
        sections = _sections(order)
        starts = accumulate((len(self.rows) * section.size_bytes for section in sections), initial=buffer_start)
        staged = list(map(Staged, sections, starts))
        self.inputs, self.outputs = staged[: len(order.inputs)], staged[len(order.inputs) :]
        self.own_outputs = [staged for staged, output in zip(self.outputs, order.outputs, strict=True) if output.is_own]

    def reads(self) -> list[Pull]:
        """From prefill into the buffer."""
        order, pulls = self._order, []
        for shard, (section, start) in zip(order.inputs, self.inputs, strict=True):
            strip = Strip(section.pool, section.offset, STAGING, start, section.size_bytes)
            pulls.append(Pull(order.request_id, shard.source, order.remote_rows, self._staged_rows(section), strip))
        return pulls

    def passes(self) -> list[tuple[str, Pull]]:
        """From the buffer into the pools of other ranks, and those ranks' connectors."""
        order, pulls = self._order, []
        for shard, (section, start) in zip(order.outputs, self.outputs, strict=True):
            strip = Strip(STAGING, start, section.pool, section.offset, section.size_bytes)
            pull = Pull(order.request_id, shard.pass_on.source, self._staged_rows(section), self.rows, strip)
            pulls += [(connector, pull) for connector in shard.pass_on.connectors]
        return pulls

    def _staged_rows(self, section: Section) -> list[int]:
        return list(range(0, len(self.rows) * section.size_bytes, section.size_bytes))


def layer_bytes(order: Reshard) -> int:
    """What one layer of one row takes in a buffer."""
    return sum(section.layer_bytes for section in _sections(order))


def cut(order: Reshard, buffer_bytes: int) -> Iterator[Reshard]:
    """Into whole rows if one fits, since those take the fewest descriptors. One layer must fit."""
    all_layers, fitting_layers = order.outputs[0].section.num_layers, buffer_bytes // layer_bytes(order)
    num_layers = min(all_layers, fitting_layers)
    num_rows = min(fitting_layers // num_layers, MAX_PIECE_ROWS)
    for layer in range(0, all_layers, num_layers):
        inputs = [replace(shard, section=shard.section.cut(layer, layer + num_layers)) for shard in order.inputs]
        outputs = [replace(shard, section=shard.section.cut(layer, layer + num_layers)) for shard in order.outputs]
        for row in range(0, len(order.local_rows), num_rows):
            remote, local = order.remote_rows[row : row + num_rows], order.local_rows[row : row + num_rows]
            yield Reshard(order.request_id, inputs, outputs, remote, local, order.lease)


def _sections(order: Reshard) -> list[Section]:
    return [shard.section for shard in order.inputs] + [shard.section for shard in order.outputs]
