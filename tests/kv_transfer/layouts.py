"""Small caches of every kind in any layout, and the real routes, connectors and staging between two of them.

What a rank should hold is cut from the whole model's cache here, without the sections that the transfer goes by.
"""

import ctypes
import random
from collections import defaultdict
from functools import cache
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from glm_ray.config.parallel import Placement
from glm_ray.distributed.sharding import CachedHeads, place_kv_heads, split, split_heads
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.kv_transfer import Lease, PageSource, Pool
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.kv_transfer.connector import KVConnector
from glm_ray.kv_transfer.nixl_transport import merged_runs
from glm_ray.kv_transfer.routes import Routes
from glm_ray.kv_transfer.staging import Staging
from glm_ray.models.interface import PagedCacheSpec, RecurrentStateSpec

PAGE, NUM_PAGES, NUM_SLOTS, NUM_LAYERS = 16, 12, 4, 6
LIMITS = Limits(PAGE, NUM_PAGES, PAGE, PAGE, NUM_SLOTS)
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
STAGING_BYTES = 4 * 20 * 1024  # a buffer holds a few layers of one page, or a few pages of the smaller caches
UNTOUCHED = 255


class Layout(NamedTuple):
    tensor: int = 1
    context: int = 1
    cuts: tuple[int, ...] = ()  # the layers at which later stages start


class Declared(NamedTuple):
    spec: PagedCacheSpec | RecurrentStateSpec
    own_part: object  # the bytes of a page or a slot that the rank should hold, for each of them


@cache
def whole(name, *shape):
    return np.random.default_rng(list(name.encode())).integers(1, UNTOUCHED, shape, np.uint8)


def heads_of(values, axis, share):
    padding = [
        (0, share.size - (share.stop - share.start)) if index == axis else (0, 0) for index in range(values.ndim)
    ]
    return np.pad(values.take(range(share.start, share.stop), axis), padding)


def gqa(num_heads, width=8):
    def declare(layer, rank, layout):
        share, name = split_heads(rank, layout.tensor, 8 * num_heads, num_heads).key_value, f"{layer}.kv"
        placement, heads = place_kv_heads(rank, layout.tensor, num_heads), CachedHeads(share, width)
        spec = PagedCacheSpec(name, (2, share.size, width), FP8, placement, heads=heads)
        return [Declared(spec, heads_of(whole(name, NUM_PAGES, PAGE, 2, num_heads, width), 3, share))]

    return declare


def dsa(layer, rank, layout, pool_tokens=1):
    """Only some layers have an indexer."""
    size, declared = layout.context, []
    placement = Placement(rank % size, size, rank // size, layout.tensor // size)
    for name, width, dtype in ((f"{layer}.latent", 16, FP8), (f"{layer}.rope_key", 3, BF16)):
        own_part = whole(name, NUM_PAGES, PAGE, width * dtype.itemsize)[:, rank % size :: size]
        declared.append(Declared(PagedCacheSpec(name, (width,), dtype, placement, size), own_part))
    if layer % 3 != 2:
        name = f"{layer}.indexer.key"
        spec = PagedCacheSpec(name, (8,), FP8, Placement(copy=rank, num_copies=layout.tensor), pool_tokens)
        declared.append(Declared(spec, whole(name, NUM_PAGES, PAGE // pool_tokens, 8)))
    return declared


def hybrid(layer, rank, layout):
    """Four and eight ranks have padded heads, and one of eight has nothing else."""
    if layer % 2:
        name = f"{layer}.indexer.unfinished_pool"
        pool = Declared(RecurrentStateSpec(name, (3, 5), BF16), whole(name, NUM_SLOTS, 30))
        return [*dsa(layer, rank, layout, pool_tokens=4), pool]
    share, matrix, window = split(rank, layout.tensor, 7), f"{layer}.matrix", f"{layer}.window"
    return [
        Declared(
            RecurrentStateSpec(matrix, (share.size, 4, 4), torch.float32, CachedHeads(share, 16)),
            heads_of(whole(matrix, NUM_SLOTS, 7, 64), 1, share),
        ),
        Declared(
            RecurrentStateSpec(window, (2, 3 * share.size * 4), BF16, CachedHeads(share, 4)),
            heads_of(whole(window, NUM_SLOTS, 2, 3, 7, 8), 3, share),
        ),
    ]


MODELS = {"2 heads": gqa(2), "5 heads": gqa(5), "8 heads": gqa(8), "dsa": dsa, "hybrid": hybrid}


def all_layouts(model, cuts):
    sizes = [(tensor, context) for tensor in (1, 2, 4, 8) for context in (1, 2, 4, 8) if context <= tensor]
    return [Layout(*size, cut) for size in sizes if size[1] == 1 or "heads" not in model for cut in cuts]


def stages_and_ranks(layout, num_layers=NUM_LAYERS):
    """In the order of the replica's ranks, which starts on the last stage."""
    stages = list(enumerate(pairwise([0, *layout.cuts, num_layers])))
    return [(stage, range(*edges), rank) for stage, edges in reversed(stages) for rank in range(layout.tensor)]


def source_of(name, stage, pools, sections):
    return PageSource("", name, b"", [Pool(pool.data_ptr(), pool.shape[1]) for pool in pools], sections, 0, stage)


class Rank:
    def __init__(self, role, model, layout, stage, layers, rank, device):
        self.declared = [declared for layer in layers for declared in MODELS[model](layer, rank, layout)]
        self.cache = KVCacheTensors([spec for spec, _ in self.declared], LIMITS, torch.device(device))
        self.staging = Staging(self.cache.pools, STAGING_BYTES) if role == "decode" else None
        pools = self.cache.pools + ([self.staging.memory[:, None]] if self.staging else [])
        self.source = source_of(f"{role} {stage} {rank}", stage, pools, self.cache.sections)
        if role == "prefill":
            for spec, own_part in self.declared:
                rows = self._bytes(spec)[: len(own_part)]
                rows.copy_(torch.from_numpy(own_part.reshape(rows.shape).copy()))

    def clear(self):
        for memory in (*self.cache.pools, self.staging.memory):
            memory.fill_(UNTOUCHED)

    def assert_holds(self, pages, slots):
        """Both map a row of this rank's to prefill's. No other row has changed."""
        for spec, own_part in self.declared:
            rows, held = pages if isinstance(spec, PagedCacheSpec) else slots, self._bytes(spec).cpu().numpy()
            expected = np.full_like(held, UNTOUCHED)
            expected[list(rows)] = own_part.reshape(-1, *held.shape[1:])[list(rows.values())]
            assert np.array_equal(held, expected), (self.source.agent_name, spec.name)

    def _bytes(self, spec):
        return self.cache.views[spec.name].view(torch.uint8)


@cache
def replica(role, model, layout, device="cpu"):
    return [Rank(role, model, layout, *place, device) for place in stages_and_ranks(layout)]


class Reader:
    """Stands in for NIXL, with the real descriptors. A read copies when it ends, which is at a random time."""

    def __init__(self, rank, transfer):
        self.staging, self.lease_cells = rank.staging, [0]
        self._source, self._transfer = rank.source, transfer

    def start_read(self, pull):
        role, stage, _ = pull.source.agent_name.split()
        assert role == "prefill" or int(stage) == self._source.stage, "a read leaves its decode stage"
        self._transfer.reads_in_flight[pull.request_id] += 1
        runs = list(zip(*(part.tolist() for part in merged_runs(pull, self._source.pools)), strict=True))
        if role == "prefill":
            self._transfer.crossed += [(pull.source, remote, size) for remote, _, size in runs]
        return pull.request_id, runs

    def start_lease_read(self, lease, cell):
        self.lease_cells[cell] = self._transfer.lease_number

    def is_done(self, handle):
        transfer = self._transfer
        if transfer.random.random() < transfer.delay_rate:
            return False
        if handle:
            request_id, runs = handle
            transfer.reads_in_flight[request_id] -= 1
            if transfer.random.random() < transfer.failure_rates.get(request_id, 0):
                raise OSError("a planted fault")
            for remote, local, size in runs:
                ctypes.memmove(local, remote, size)
        return True

    def forget(self, agent_name):
        pass


class Transfer:
    """Between two replicas, with the test in the place of decode's rank 0."""

    def __init__(self, model, prefill, decode, seed=0, delay_rate=0.0):
        self.prefill, self.decode = replica("prefill", model, prefill), replica("decode", model, decode)
        self.random, self.delay_rate, self.failure_rates, self.lease_number = random.Random(seed), delay_rate, {}, 7
        self.crossed, self.reads_in_flight, self.errors, self.ended = [], defaultdict(int), defaultdict(set), []
        self._unread, self._unanswered, self._connectors = defaultdict(list), defaultdict(int), {}
        for rank in self.decode:
            rank.clear()
            name = rank.source.agent_name
            self._connectors[name] = KVConnector(Reader(rank, self), self._endpoint(name), timeout_s=60)
        sources = ([rank.source for rank in ranks] for ranks in (self.prefill, self.decode))
        self._routes = Routes(*sources, list(self._connectors))

    def request(self, request_id, pages, slots):
        """Both map a row of decode's to prefill's."""
        lease = Lease(self.prefill[0].source, 0, 7)
        orders = self._routes.of_pages(request_id, list(pages.values()), list(pages), lease)
        for local, remote in slots.items():
            orders += self._routes.of_state(request_id, remote, local, lease)
        self._unanswered[request_id] += len(orders)
        for connector, order in orders:
            self._unread[connector].append(("rank 0", order))

    def finish(self):
        for _ in range(10_000):
            for name, connector in self._connectors.items():
                connector.turn(self._unread.pop(name, []))
            for _, answer in self._unread.pop("rank 0", []):
                self._note(answer)
            if not any(self._unanswered.values()):
                return
        raise AssertionError("the transfer hangs")

    def assert_arrived(self, pages, slots):
        for rank in self.decode:
            rank.assert_holds(pages, slots)

    def _note(self, answer):
        self.errors[answer.request_id] |= {answer.error} - {None}
        self._unanswered[answer.request_id] -= 1
        if not self._unanswered[answer.request_id]:
            assert not self.reads_in_flight[answer.request_id], "a request was answered while a read still writes"
            self.ended.append(answer.request_id)

    def _endpoint(self, name):
        return SimpleNamespace(send=lambda peer, sent: self._unread[peer].append((name, sent)), flush=lambda: None)
