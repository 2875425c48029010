"""Transfers between any two layouts, bit for bit, without processes."""

import random
from itertools import product

import numpy as np
import pytest
import torch

from glm_ray.config.parallel import Placement
from glm_ray.distributed.sharding import CachedHeads, place_kv_heads, split_heads
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.kv_transfer import Input, Lease, Output, PassOn, Pull, Reshard
from glm_ray.kv_cache.pages import PagePool
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.kv_transfer import pieces
from glm_ray.kv_transfer.nixl_transport import merged_runs
from glm_ray.kv_transfer.routes import Routes
from glm_ray.kv_transfer.staging import Staging
from glm_ray.memory.sizing import RESHARD_BYTES
from glm_ray.models.interface import PagedCacheSpec
from tests.kv_transfer.layouts import (
    BF16,
    FP8,
    MODELS,
    STAGING_BYTES,
    Layout,
    Transfer,
    all_layouts,
    source_of,
    stages_and_ranks,
)

PAGES, SLOTS = {1: 3, 2: 4, 7: 5, 8: 11, 4: 0}, {1: 2}  # prefill's, by decode's
CUTS = [(), (3,), (2, 4)]
META = torch.device("meta")


def assert_crossed_once(transfer):
    """Of ranks that hold the same, only one was read for each byte."""
    reads = {}
    for source, address, size in transfer.crossed:
        [(index, pool)] = [
            (index, pool)
            for index, (pool, memory) in enumerate(zip(source.pools, pools_of(transfer, source), strict=True))
            if 0 <= address - pool.address < memory.nbytes
        ]
        rows, offsets = np.divmod(np.arange(address, address + size, 128) - pool.address, pool.row_bytes)
        for section in source.sections:
            is_in = (offsets >= section.offset) & (offsets < section.offset + section.size_bytes)
            if section.pool == index and section.units.held and is_in.any():
                shard = reads.setdefault((source.stage, section), [])
                shard += zip(rows[is_in].tolist(), offsets[is_in].tolist(), strict=True)
    for (_, section), read in reads.items():
        assert len(read) == len(set(read)) == len(SLOTS if section.is_state else PAGES) * section.size_bytes // 128


def pools_of(transfer, source):
    return next(rank.cache.pools for rank in transfer.prefill if rank.source is source)


@pytest.mark.parametrize("num_pairs", [25, pytest.param(None, marks=pytest.mark.full, id="all")])
@pytest.mark.parametrize("model", MODELS)
def test_every_byte_that_decode_needs_arrives_and_crosses_hosts_once(model, num_pairs):
    pairs = list(product(all_layouts(model, CUTS), repeat=2))
    for prefill, decode in random.Random(0).sample(pairs, num_pairs or len(pairs)):
        transfer = Transfer(model, prefill, decode)
        transfer.request("a", PAGES, SLOTS)
        transfer.finish()
        assert not transfer.errors["a"]
        transfer.assert_arrived(PAGES, SLOTS)
        assert_crossed_once(transfer)


UNLIKE = [
    ("8 heads", Layout(1), Layout(4, 1, (3,))),
    ("5 heads", Layout(4, 1, (2, 4)), Layout(2)),
    ("hybrid", Layout(4, 4), Layout(4, 2, (3,))),
]


@pytest.mark.parametrize("pair", UNLIKE, ids=str)
def test_requests_that_contend_for_staging_all_end_and_one_that_fails_harms_no_other(pair):
    for seed in range(4):
        transfer = Transfer(*pair, seed, delay_rate=0.7)
        transfer.failure_rates["0"] = 0.5
        rows = {str(slot): ({page: 11 - page for page in range(slot, 12, 4)}, {slot: 3 - slot}) for slot in range(4)}
        for request_id, (pages, slots) in rows.items():
            transfer.request(request_id, pages, slots)
        transfer.finish()
        assert transfer.errors == {"0": {"a planted fault"}, "1": set(), "2": set(), "3": set()}
        transfer.failure_rates.clear()
        transfer.request("again", *rows["0"])
        transfer.finish()
        transfer.assert_arrived({page: 11 - page for page in range(12)}, {slot: 3 - slot for slot in range(4)})


def test_a_short_prompt_does_not_wait_for_long_ones():
    transfer = Transfer("8 heads", Layout(2), Layout(1), delay_rate=0.5)
    for index in range(8):
        transfer.request(f"long {index}", {page: page for page in range(11)}, {})
    transfer.request("short", {11: 11}, {})
    transfer.finish()
    assert transfer.ended[0] == "short"


@pytest.mark.parametrize("pair", UNLIKE, ids=str)
def test_resharded_pages_do_not_count_without_their_lease(pair):
    transfer = Transfer(*pair)
    transfer.lease_number = 0
    transfer.request("a", PAGES, SLOTS)
    transfer.finish()
    assert transfer.errors["a"] == {"prefill lost contact, and took its pages back"}


def test_a_layer_that_fits_no_buffer_fails_its_request_and_names_the_setting(monkeypatch):
    transfer = Transfer("8 heads", Layout(2), Layout(1))
    monkeypatch.setattr(transfer.decode[0].staging, "buffer_bytes", 1024)
    transfer.request("a", PAGES, {})
    transfer.finish()
    assert "Lower page_size" in transfer.errors["a"].pop()


def real_gqa(layer, rank, layout):
    share = split_heads(rank, layout.tensor, 96, 8).key_value
    placement = place_kv_heads(rank, layout.tensor, 8)
    return [PagedCacheSpec(f"{layer}.kv", (2, share.size, 128), BF16, placement, heads=CachedHeads(share, 128))]


def real_dsa(layer, rank, layout):
    size = layout.context
    placement = Placement(rank % size, size, rank // size, layout.tensor // size)
    key = PagedCacheSpec(f"{layer}.indexer.key", (128,), FP8, Placement(copy=rank, num_copies=layout.tensor))
    widths = {f"{layer}.latent": 512, f"{layer}.rope_key": 64}
    specs = [PagedCacheSpec(name, (width,), BF16, placement, size) for name, width in widths.items()]
    return specs + [key] * (layer % 4 == 0)


def sources_at_78_layers(declare, layout):
    sources = []
    for stage, layers, rank in stages_and_ranks(layout, 78):
        specs = [spec for layer in layers for spec in declare(layer, rank, layout)]
        cache = KVCacheTensors(specs, Limits(64, 4096, 64, 64, 1), META)
        sources.append(source_of("", stage, [*cache.pools, torch.empty(0, 1)], cache.sections))
    return sources


def reads_of_128k_tokens(declare, prefill, decode, local_pages):
    """For each decode rank: the descriptors of its reads from prefill, and the pieces that it stages."""
    sources, own = sources_at_78_layers(declare, prefill), sources_at_78_layers(declare, decode)
    pool = PagePool(4096)
    pool.release(pool.take_free(3000))
    descriptors, num_pieces = [0] * len(own), [0] * len(own)
    buffer_bytes = Staging([torch.empty(0, device=META)], RESHARD_BYTES).buffer_bytes
    for rank, order in Routes(sources, own, range(len(own))).of_pages("a", pool.take_free(2048), local_pages, None):
        pulls = [order]
        if isinstance(order, Reshard):
            parts = list(pieces.cut(order, buffer_bytes))
            pulls = [pull for part in parts for pull in pieces.Piece(part, 0).reads()]
            num_pieces[rank] += len(parts)
        descriptors[rank] += sum(len(merged_runs(pull, own[rank].pools).sizes) for pull in pulls)
    return max(descriptors), max(num_pieces)


@pytest.mark.parametrize(
    ("declare", "layout", "neighbours", "scattered"),
    [
        (real_gqa, Layout(4), 1, 2048),
        (real_gqa, Layout(2, 1, (39,)), 1, 2048),
        (real_dsa, Layout(4), 1, 512),
        (real_dsa, Layout(4, 4, (40,)), 2, 2048 + 512),
    ],
)
def test_equal_layouts_stage_nothing_and_take_at_most_a_descriptor_for_each_page_and_region(
    declare, layout, neighbours, scattered
):
    assert reads_of_128k_tokens(declare, layout, layout, list(range(2048))) == (neighbours, 0)
    assert reads_of_128k_tokens(declare, layout, layout, list(range(0, 4096, 2))) == (scattered, 0)


@pytest.mark.parametrize(
    ("declare", "prefill", "decode", "most_descriptors", "most_pieces"),
    [
        (real_gqa, Layout(8), Layout(4), 684, 342),
        (real_gqa, Layout(1), Layout(4), 512, 512),
        (real_dsa, Layout(8, 8, (40,)), Layout(8), 896, 48),
        (real_dsa, Layout(8), Layout(8, 8, (40,)), 512, 24),
    ],
)
def test_unlike_layouts_take_no_descriptor_for_a_layer_or_a_token(
    declare, prefill, decode, most_descriptors, most_pieces
):
    descriptors, num_pieces = reads_of_128k_tokens(declare, prefill, decode, list(range(0, 4096, 2)))
    assert descriptors <= most_descriptors and 0 < num_pieces <= most_pieces


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_page_past_4_gib_is_resharded_into_its_place_without_allocating(device):
    def cache(layout, rank, num_pages, device):
        return KVCacheTensors(real_gqa(0, rank, layout), Limits(4, num_pages, 4, 4, 1), torch.device(device))

    page = 2**32 // (4 * 2 * 8 * 128 * 2) + 5
    halves, target = (
        [cache(Layout(2), rank, page + 1, "meta") for rank in (0, 1)],
        cache(Layout(1), 0, page + 1, device),
    )
    staging = Staging(target.pools, 4 * STAGING_BYTES)
    inputs = [Input(source_of("", 0, half.pools, half.sections), half.sections[0]) for half in halves]
    outputs = [Output(target.sections[0], True, PassOn(None, []))]
    piece = pieces.Piece(Reshard("a", inputs, outputs, [page], [page], Lease(None, 0, 0)), 0)
    own = source_of("", 0, [*target.pools, staging.memory[:, None]], []).pools
    assert merged_runs(piece.reads()[0], own).remote_starts.tolist() == [page * 4 * 2 * 4 * 128 * 2]
    assert merged_runs(Pull("a", inputs[0].source, [0], [page]), own).local_starts[0] - own[0].address > 2**32

    values = torch.randn(4, 2, 8, 128, device=device).to(BF16)
    for (section, start), half in zip(piece.inputs, values.chunk(2, 2), strict=True):
        staging.memory[start : start + section.size_bytes] = half.flatten().view(torch.uint8)
    if device == "cuda":
        torch.cuda.synchronize()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    event = staging.start_resharding(piece, 0)
    while not staging.is_done(event):
        pass
    assert device == "cpu" or torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert torch.equal(target.views["0.kv"][page], values)
