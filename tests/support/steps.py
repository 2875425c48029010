"""Steps and caches for kernel tests, laid out as the runner would."""

import numpy as np
import torch

from glm_ray.kernels.operands import Places, Spans
from tests.support.operands import DEVICE, DTYPE, normal


class Layout:
    """Sequences of (rows, length), in shuffled slots and pages. `saves` holds (sequence, length)."""

    def __init__(self, rows_and_lengths, page_size=16, saves=()):
        row_counts, lengths = np.array(rows_and_lengths).T
        shuffled, count, width = np.random.default_rng(0).permutation, len(lengths), lengths.max() // page_size + 1
        page_counts, slots = lengths // page_size + 1, shuffled(count)
        self.page_size, self.num_pages, self.num_blocks = page_size, int(page_counts.sum()), count + len(saves)
        tables = np.zeros((count, width), np.int32)
        tables[np.arange(width) < page_counts[slots.argsort(), None]] = shuffled(self.num_pages)
        saves = [(slots[index], length, count + block) for block, (index, length) in enumerate(saves)]
        self.spans = Spans(row_counts, lengths, tables[slots], page_size, slots, saves)

        self.rows, row_slots = int(row_counts.sum()), np.repeat(slots, row_counts)
        positions = np.arange(self.rows) + np.repeat(lengths - row_counts.cumsum(), row_counts)
        cache_rows = tables[row_slots, positions // page_size] * page_size + positions % page_size
        arrays = positions, row_slots, cache_rows, tables
        self.places = Places(*(torch.tensor(array, dtype=torch.int32, device=DEVICE) for array in arrays))

    def paged(self, width, dtype=DTYPE, pool=1, layers=2):
        """One layer's rows among others'. Those past each sequence's end hold NaNs."""
        memory = torch.empty(self.num_pages, layers, self.page_size // pool, width, dtype=dtype, device=DEVICE)
        values = normal(self.num_pages, self.page_size // pool, width)
        for length, pages in zip(self.spans.lengths, self.spans.pages, strict=True):
            values[pages[length // self.page_size], length % self.page_size // pool :] = torch.nan
        return memory[:, -1].copy_(values)

    def blocks(self, *shape, dtype=DTYPE):
        return normal(self.num_blocks, 2, *shape, dtype=dtype)[:, 1]

    def turns(self, width):
        angles = 10 * normal(self.rows, width // 2, dtype=torch.float32)
        return torch.stack([angles.cos(), angles.sin()], 2).flatten(1) if width else None


def copy(view):
    """With the same strides, which kernels are compiled for."""
    return None if view is None else view.new_empty_strided(view.shape, view.stride()).copy_(view)
