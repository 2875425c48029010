"""Which decode rank reads what from which prefill rank, between any two layouts. No torch.

Every byte leaves prefill once. A decode stage reads only its own layers. Those of its ranks that need the same shards
of prefill's cache each read a share of the pages, and pass on to the others what those need of it. A shard that both
pools hold alike is read straight into its place, and any other is resharded on the way (staging.py).
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from glm_ray.ipc.kv_transfer import Input, Lease, Output, PageSource, PassOn, Pull, Reshard, Section, Strip

Order = tuple[str, Pull | Reshard]  # and the address of the connector that gets it


class _Shard(NamedTuple):
    section: Section
    ranks: list[int]  # that hold it


class _Stage(NamedTuple):
    """One stage's part of one kind of cache."""

    layers: range  # counted among the model's layers that have this kind
    shards: list[_Shard]

    def cut(self, first: int, stop: int) -> list[_Shard]:
        start = self.layers.start
        return [_Shard(section.cut(first - start, stop - start), ranks) for section, ranks in self.shards]


class _Route(NamedTuple):
    """Shards of prefill's, and all the shards of one decode stage that need something of them."""

    inputs: list[_Shard]
    outputs: list[_Shard]
    strip: Strip | None = None  # set if there is one of each, and the two are alike

    @property
    def is_state(self) -> bool:
        return self.outputs[0].section.is_state


class Routes:
    """From one prefill replica. All lists are by rank."""

    def __init__(self, prefill: list[PageSource], decode: list[PageSource], connectors: list[str]) -> None:
        self.prefill, self._decode, self._connectors = prefill, decode, connectors
        self._are_compatible = prefill[0].kv_format_id == decode[0].kv_format_id
        self._routes = _joined(_find_routes(prefill, decode)) if self._are_compatible else []

    def of_pages(self, request_id: str, remote_pages: list[int], local_pages: list[int], lease: Lease) -> list[Order]:
        if not self._are_compatible:  # the reader refuses this, and says why
            return [(self._connectors[0], Pull(request_id, self.prefill[0], [], []))]
        routes = [route for route in self._routes if not route.is_state]
        return [order for route in routes for order in self._share(route, request_id, remote_pages, local_pages, lease)]

    def of_state(self, request_id: str, remote_slot: int, local_slot: int, lease: Lease) -> list[Order]:
        routes = [route for route in self._routes if route.is_state]
        return [
            order for route in routes for order in self._share(route, request_id, [remote_slot], [local_slot], lease)
        ]

    def _share(
        self, route: _Route, request_id: str, remote_rows: list[int], local_rows: list[int], lease: Lease
    ) -> Iterator[Order]:
        readers = [rank for shard in route.outputs for rank in shard.ranks]
        for turn, rank in enumerate(readers):
            start, stop = (len(local_rows) * edge // len(readers) for edge in (turn, turn + 1))
            if start == stop:
                continue
            remote, local = remote_rows[start:stop], local_rows[start:stop]
            inputs = [Input(self.prefill[ranks[turn % len(ranks)]], section) for section, ranks in route.inputs]
            outputs = [Output(section, rank in ranks, self._pass_on(rank, ranks)) for section, ranks in route.outputs]
            if route.strip:
                pass_on = outputs[0].pass_on if len(readers) > 1 else None
                pull = Pull(request_id, inputs[0].source, remote, local, route.strip, lease, pass_on)
                yield self._connectors[rank], pull
            else:
                yield self._connectors[rank], Reshard(request_id, inputs, outputs, remote, local, lease)

    def _pass_on(self, reader: int, holders: list[int]) -> PassOn:
        return PassOn(self._decode[reader], [self._connectors[rank] for rank in holders if rank != reader])


def _find_routes(prefill: list[PageSource], decode: list[PageSource]) -> Iterator[_Route]:
    for kind in dict.fromkeys(section.kind for source in decode for section in source.sections):
        for sending, receiving in product(_stages(prefill, kind), _stages(decode, kind)):
            first = max(sending.layers.start, receiving.layers.start)
            stop = min(sending.layers.stop, receiving.layers.stop)
            if first < stop:
                yield from _connect(sending.cut(first, stop), receiving.cut(first, stop))


def _stages(sources: list[PageSource], kind: str) -> list[_Stage]:
    """Those that have this kind of cache, from the first on."""
    holders: dict[int, dict[Section, list[int]]] = {}
    for rank, source in enumerate(sources):
        for section in source.sections:
            if section.kind == kind:
                holders.setdefault(source.stage, {}).setdefault(section, []).append(rank)
    stages, first = [], 0
    for _, ranks_by_section in sorted(holders.items()):
        shards = [_Shard(*item) for item in ranks_by_section.items()]
        stages.append(_Stage(range(first, first + shards[0].section.num_layers), shards))
        first = stages[-1].layers.stop
    return stages


def _connect(inputs: list[_Shard], outputs: list[_Shard]) -> list[_Route]:
    """For shards of the same layers. No input is in two of the routes."""
    routes: list[_Route] = []
    for output in outputs:
        local = output.section
        if alike := [shard for shard in inputs if shard.section.units == local.units]:
            remote = alike[0].section
            strip = Strip(remote.pool, remote.offset, local.pool, local.offset, local.size_bytes)
            routes.append(_Route(alike, [output], strip))
            continue
        needed = [shard for shard in inputs if set(shard.section.units.held) & set(local.units.held)]
        route = _Route(needed, [output])
        for other in [other for other in routes if any(shard in needed for shard in other.inputs)]:
            routes.remove(other)
            further = [shard for shard in route.inputs if shard not in other.inputs]
            route = _Route(other.inputs + further, other.outputs + route.outputs)
        routes.append(route)
    return routes


def _joined(routes: Iterator[_Route]) -> list[_Route]:
    """Joins the strips that are neighbours on both sides. Between equal layouts, those of pages become whole rows."""
    joined: list[_Route] = []
    for route in sorted(routes, key=lambda route: route.outputs[0].section.offset):
        for index, earlier in enumerate(joined):
            if earlier.strip and route.strip and _continues(earlier, route):
                strip = earlier.strip._replace(size_bytes=earlier.strip.size_bytes + route.strip.size_bytes)
                joined[index] = earlier._replace(strip=strip)
                break
        else:
            joined.append(route)
    return joined


def _continues(earlier: _Route, later: _Route) -> bool:
    assert earlier.strip and later.strip
    remote_pool, remote_offset, local_pool, local_offset, size_bytes = earlier.strip
    following = Strip(
        remote_pool, remote_offset + size_bytes, local_pool, local_offset + size_bytes, later.strip.size_bytes
    )
    has_same_sender = earlier.inputs[0].ranks == later.inputs[0].ranks
    return later.strip == following and has_same_sender and earlier.outputs[0].ranks == later.outputs[0].ranks
