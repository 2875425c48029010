"""Times attention, the indexer, KDA and mHC at one TP4 rank's shapes: python -m benchmarks.attention

A figure is the median of 20 CUDA-graph replays. Pages lie in order, in a pool of 78 layers.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from benchmarks import report
from benchmarks.timing import microseconds
from glm_ray.kernels.interface import (
    FP8,
    AttentionMetadata,
    HostAttentionMetadata,
    KdaWeights,
    MhcWeights,
    MlaCache,
    Selection,
)
from glm_ray.kernels.triton import backend as gpu
from glm_ray.models.layers.recurrent import plan_runs

_PAGE, _LAYERS, _HEADS, _COUNT = 64, 78, 16, 2048
_BF16 = torch.bfloat16

Call = Callable[[], object]


def _normal(*shape: int, dtype: torch.dtype = _BF16) -> Tensor:
    return torch.randn(shape, dtype=_BF16).to(dtype)


def _metadata(sequences: int, tokens: int, length: int) -> AttentionMetadata:
    """The last `tokens` of each of several sequences of one length."""
    tables = torch.arange(sequences * length // _PAGE, dtype=torch.int32).view(sequences, -1)
    positions = torch.arange(length - tokens, length, dtype=torch.int32).repeat(sequences)
    slots = torch.arange(sequences, dtype=torch.int32).repeat_interleave(tokens)
    return AttentionMetadata(positions, slots, slots * length + positions, tables)


def _paged(metadata: AttentionMetadata, width: int, dtype: torch.dtype) -> Tensor:
    pages = metadata.page_tables.numel()
    return torch.empty(pages, _LAYERS, _PAGE, width, dtype=dtype)[:, 0].copy_(_normal(pages, _PAGE, width))


def _selection(metadata: AttentionMetadata) -> Selection:
    return Selection(torch.empty(len(metadata.positions), _COUNT, dtype=torch.int32), 1)


def mla(sequences: int, tokens: int, length: int, heads: int = _HEADS, kv_dtype: torch.dtype = _BF16) -> Call:
    """Over random positions with 16 heads, and over all with any other number."""
    metadata, selection = _metadata(sequences, tokens, length), None
    if heads == _HEADS:
        selection = _selection(metadata)
        gpu.select_best(torch.rand(sequences * tokens, length), metadata, selection, 0, _PAGE)
    cache = MlaCache(_paged(metadata, 512, kv_dtype), _paged(metadata, 64, _BF16))
    return partial(gpu.mla_attention, _normal(heads, sequences * tokens, 576), cache, metadata, selection, 1 / 16)


def gqa(sequences: int, length: int) -> Call:
    """GLM-4.6's decodes. Each call has its own layer, so that L2 doesn't serve the cache."""
    metadata, q = _metadata(sequences, 1, length), _normal(sequences, 24, 128)
    layers = cycle(_normal(metadata.page_tables.numel(), 3, _PAGE, 2, 2, 128).unbind(1))
    return lambda: gpu.gqa_decode(q, next(layers), metadata, 1)


def indexer(sequences: int, tokens: int, length: int, selects: bool = True) -> Call:
    metadata, all_tokens = _metadata(sequences, tokens, length), sequences * tokens
    selection, keys, scores = _selection(metadata), _paged(metadata, 128, FP8), torch.empty(all_tokens, length)
    q, weights = _normal(all_tokens, 32, 128, dtype=FP8), torch.randn(all_tokens, 32)

    def run() -> None:
        gpu.index_scores(q, weights, keys, metadata, selection, 0, scores, sequences == 1 < tokens)
        if selects:
            gpu.select_best(scores, metadata, selection, 0, _PAGE)

    return run


def kda(sequences: int, tokens: int) -> Call:
    """With the convolutions and gates."""
    counts, slots, all_tokens = np.full(sequences, tokens), np.arange(sequences), sequences * tokens
    runs = plan_runs(
        HostAttentionMetadata(counts, counts, np.zeros((sequences, 0)), _PAGE, slots), torch.get_default_device()
    )
    weights = KdaWeights(torch.randn(4, 6144), torch.randn(2048), torch.ones(_HEADS), -5.0)
    inputs = _normal(all_tokens, 6144), _normal(all_tokens, 2048), _normal(all_tokens, _HEADS).sigmoid()
    state, out = (torch.zeros(sequences, _HEADS, 128, 128), _normal(sequences, 3, 6144)), _normal(all_tokens, 2048)
    if tokens == 1:
        return partial(gpu.kda_decode, *inputs, weights, *state, torch.arange(sequences, dtype=torch.int32), out)
    return partial(gpu.kda_chunks, *inputs, weights, *state, runs, out)


def mhc(tokens: int) -> Call:
    """With the norm and the quantisation."""
    connection = MhcWeights(_normal(24, 16384) / 128, torch.ones(24), torch.zeros(24), 1e-6, 20)
    inputs = _normal(tokens, 4, 4096), _normal(tokens, 4096), torch.rand(tokens, 20) / 4
    return partial(gpu.mhc_mix, *inputs, connection, _normal(4096), 1e-5, 128)


CASES: dict[str, Callable[[], Call]] = {
    "DSA attention, 16,384 tokens from position 0": partial(mla, 1, 16384, 16384),
    "DSA attention, last 4,096 tokens of 65,536": partial(mla, 1, 4096, 65536),
    "DSA attention, the same with an FP8 cache": partial(mla, 1, 4096, 65536, kv_dtype=FP8),
    "DSA attention, 1 stream at 65,536": partial(mla, 1, 1, 65536),
    "DSA attention, 64 streams at 4,096": partial(mla, 64, 1, 4096),
    "absorbed MLA, 20 heads, 64 streams at 4,096": partial(mla, 64, 1, 4096, heads=20),
    "GQA, 1 stream at 65,536": partial(gqa, 1, 65536),
    "GQA, 64 streams at 4,096": partial(gqa, 64, 4096),
    "indexer scores, 16,384 tokens": partial(indexer, 1, 16384, 16384, selects=False),
    "indexer scores and selection, 16,384 tokens": partial(indexer, 1, 16384, 16384),
    "indexer scores, last 4,096 tokens of 65,536": partial(indexer, 1, 4096, 65536, selects=False),
    "indexer scores and selection, last 4,096 tokens of 65,536": partial(indexer, 1, 4096, 65536),
    "indexer scores and selection, 1 stream at 65,536": partial(indexer, 1, 1, 65536),
    "KDA, 1 x 16,384": partial(kda, 1, 16384),
    "KDA, 8 x 2,048": partial(kda, 8, 2048),
    "KDA, 1 stream": partial(kda, 1, 1),
    "KDA, 256 streams": partial(kda, 256, 1),
    "mHC, 1 token": partial(mhc, 1),
    "mHC, 16,384 tokens": partial(mhc, 16384),
}

if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    report.heading("operation", "µs")
    for name, prepare in CASES.items():
        report.row(name, microseconds([prepare()] * 3))
