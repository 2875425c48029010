"""The ranks of a replica: their groups, where they store a token, and their shares of a weight."""

from itertools import combinations

import numpy as np
import pytest
import torch

from glm_ray.config.parallel import ParallelLayout
from glm_ray.config.settings import Settings
from glm_ray.distributed.group import Group
from glm_ray.distributed.sharding import Share, place_kv_heads, split, split_heads


def test_all_ranks_form_one_tensor_group():
    layout = ParallelLayout.from_settings(Settings(model="m", tensor_parallel_size=4))
    groups = [Group.from_layout(layout, "tensor", rank) for rank in range(layout.world_size)]
    assert [(group.rank, group.size) for group in groups] == [(0, 4), (1, 4), (2, 4), (3, 4)]
    with pytest.raises(ValueError, match="4 ranks has no rank 4"):
        Group.from_layout(layout, "tensor", 4)


def test_neighbours_form_a_context_group():
    groups = [ParallelLayout(8, 4).groups_of(rank)["context"] for rank in range(8)]
    assert groups == [range(4)] * 4 + [range(4, 8)] * 4


@pytest.mark.parametrize("array", [np.array, torch.tensor], ids=["host", "device"])
def test_a_position_is_stored_at_its_offset_in_its_page(array):
    page_tables, slots, positions = array([[5, 2], [0, 7]]), array([0, 0, 0, 1]), array([0, 15, 16, 19])
    assert ParallelLayout(2).slot_mapping(page_tables, slots, positions, 16).tolist() == [80, 95, 32, 115]


def test_shares_are_equal_and_aligned_and_the_last_ranks_hold_the_padding():
    shares = [split(rank, 4, 70, alignment=32) for rank in range(4)]
    assert shares == [Share(0, 32, 32), Share(32, 64, 32), Share(64, 70, 32), Share(70, 70, 32)]


@pytest.mark.parametrize("num_ranks", [1, 2, 4, 8])
@pytest.mark.parametrize(("query_heads", "kv_heads"), [(96, 8), (8, 2), (9, 3), (20, 20)])
def test_each_query_head_is_on_one_rank_beside_its_kv_head(query_heads, kv_heads, num_ranks):
    shares = [split_heads(rank, num_ranks, query_heads, kv_heads) for rank in range(num_ranks)]
    assert [head for query, _ in shares for head in range(query.start, query.stop)] == list(range(query_heads))
    assert len({(query.size, key_value.size) for query, key_value in shares}) == 1
    placements = [place_kv_heads(rank, num_ranks, kv_heads) for rank in range(num_ranks)]
    assert len({placement[::2] for placement in placements}) == num_ranks
    for one, other in combinations(range(num_ranks), 2):
        assert placements[one].shard != placements[other].shard or shares[one].key_value == shares[other].key_value
    for query, key_value in shares:
        needed = {head // (query_heads // kv_heads) for head in range(query.start, query.stop)}
        assert needed <= set(range(key_value.start, key_value.stop))
