"""Random operands for comparing kernels with the reference: on the GPU if there is one, else for the interpreter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glm_ray.kernels.interface import FP8, AttentionMetadata, HostAttentionMetadata, Weight

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter's bf16 dot is wrong
PACKED_FORMS = ("nvfp4", "mxfp4", "int4", "int4_zeros", "int8")


def normal(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def random_weight(form: str, *shape: int) -> Weight:
    """Scaled so that a GEMM with unit normal inputs is about unit normal. FP8 forms in `_16` take 16-bit inputs."""
    *experts, rows, columns = shape
    if form == "plain":
        return Weight(normal(*shape).mul_(columns**-0.5))
    if form in PACKED_FORMS:
        return _random_packed_weight(form, *shape)
    block = {"channel": (1, columns), "block": (128, 128), "half_block": (64, 64)}[form.removesuffix("_16")]
    scale = torch.rand(*experts, rows // block[0], columns // block[1], device=DEVICE) + 0.5
    input_group = None if form.endswith("_16") else block[1]
    return Weight(normal(*shape).mul_(64).clamp_(-448, 448).to(FP8), scale / (64 * columns**0.5), input_group)


def _random_packed_weight(form: str, *shape: int) -> Weight:
    def random_bytes(stop: int, height: int, width: int) -> Tensor:
        return torch.randint(stop, (*experts, height, width), dtype=torch.uint8, device=DEVICE)

    *experts, rows, columns = shape
    num_groups = columns // {"nvfp4": 16, "mxfp4": 32, "int4": 128, "int4_zeros": 32, "int8": columns}[form]
    scale = (torch.rand(*experts, num_groups, rows, device=DEVICE) + 0.5) / (4 * columns**0.5)
    if form == "int8":
        return Weight(random_bytes(256, rows, columns), (scale / 16).to(DTYPE), code="int8")
    values = random_bytes(256, rows, columns // 2)
    if form == "nvfp4":  # the two halves, as of a gate and its up projection, have their own outer scales
        outer_scale = (torch.rand(*experts, 2, device=DEVICE) + 0.5) / 1024
        return Weight(values, (scale * 1024).to(FP8), code="e2m1", outer_scale=outer_scale)
    if form == "mxfp4":
        return Weight(values, (scale.log2().round() + 127).to(torch.uint8), code="e2m1")
    zeros = random_bytes(16, num_groups, rows) if form == "int4_zeros" else None
    return Weight(values, scale.to(DTYPE), code="int4", zeros=zeros)


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Relative, and row by row, so that one wrong row among thousands shows."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    return (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)


class RandomStep:
    """A step as the runner would lay it out, in shuffled slots and pages.

    Each sequence is its number of tokens in the step, and its length after it. `saves` has (sequence, length) for each
    checkpoint of recurrent state.
    """

    def __init__(
        self, tokens_and_lengths: Sequence[tuple[int, int]], page_size: int = 16, saves: Sequence[tuple[int, int]] = ()
    ) -> None:
        query_lens, lengths = np.array(tokens_and_lengths).T
        shuffled, count, width = np.random.default_rng(0).permutation, len(lengths), lengths.max() // page_size + 1
        page_counts, slots = lengths // page_size + 1, shuffled(count)
        self.page_size, self.num_pages, self.num_blocks = page_size, int(page_counts.sum()), count + len(saves)
        tables = np.zeros((count, width), np.int32)
        tables[np.arange(width) < page_counts[slots.argsort(), None]] = shuffled(self.num_pages)
        blocks = [(slots[index], length, count + block) for block, (index, length) in enumerate(saves)]
        self.host_metadata = HostAttentionMetadata(query_lens, lengths, tables[slots], page_size, slots, blocks)

        self.num_tokens, token_slots = int(query_lens.sum()), np.repeat(slots, query_lens)
        positions = np.arange(self.num_tokens) + np.repeat(lengths - query_lens.cumsum(), query_lens)
        slot_mapping = tables[token_slots, positions // page_size] * page_size + positions % page_size
        arrays = positions, token_slots, slot_mapping, tables
        self.metadata = AttentionMetadata(*(torch.tensor(array, dtype=torch.int32, device=DEVICE) for array in arrays))

    def paged(self, width: int, dtype: torch.dtype = DTYPE, pool: int = 1, layers: int = 2) -> Tensor:
        """One layer's cache, strided as in a pool of several. Entries past each sequence's end hold NaNs."""
        memory = torch.empty(self.num_pages, layers, self.page_size // pool, width, dtype=dtype, device=DEVICE)
        values = normal(self.num_pages, self.page_size // pool, width)
        for length, pages in zip(self.host_metadata.lengths, self.host_metadata.pages, strict=True):
            values[pages[length // self.page_size], length % self.page_size // pool :] = torch.nan
        return memory[:, -1].copy_(values)

    def blocks(self, *shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
        return normal(self.num_blocks, 2, *shape, dtype=dtype)[:, 1]

    def cos_sin(self, width: int) -> Any:
        """For rope at random angles, or None if the width is 0."""
        angles = 10 * normal(self.num_tokens, width // 2, dtype=torch.float32)
        return torch.stack([angles.cos(), angles.sin()], 2).flatten(1) if width else None
