"""Times one TP8 rank's sparse attention of GLM-5.2, undivided and divided: python -m benchmarks.context_parallel

There is one GPU, so local copies of the same size stand in for the exchanges. They are in the divided time. Beside it
is what the real ones would cost at 350 GB/s and 8 µs each. Positions are selected at random, and a figure is the
median of 20 CUDA-graph replays, for one layer.
"""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.local_group import Exchanged, LocalGroup
from benchmarks.slices import write_config
from benchmarks.timing import microseconds
from glm_ray.config.model_files import read_config
from glm_ray.distributed.group import Group
from glm_ray.kernels.interface import FP8, AttentionMetadata, HostAttentionMetadata, MlaCache, Selection
from glm_ray.kernels.triton import backend as gpu
from glm_ray.models.interface import RankContext
from glm_ray.models.layers.attention.context_parallel import GATHERED_TOKENS, ContextParallel

_PAGE, _RANKS, _SELECTED = 64, 8, 2048
_BF16 = torch.bfloat16


class _Step(NamedTuple):
    name: str
    sequences: int
    tokens: int  # of each
    length: int


_STEPS = [
    _Step("the first 16K chunk", 1, 16384, 16384),
    _Step("a 16K chunk that ends at 64K", 1, 16384, 65536),
    _Step("1K new tokens after 64K", 1, 1024, 66560),
    *(_Step(f"decode, {streams} at 64K", streams, 1, 65536) for streams in (1, 16, 64)),
]


def _lay_out(step: _Step) -> tuple[HostAttentionMetadata, AttentionMetadata, Selection]:
    tables = np.arange(step.sequences * step.length // _PAGE, dtype=np.int32).reshape(step.sequences, -1)
    ones = np.ones(step.sequences, np.int64)
    host_metadata = HostAttentionMetadata(ones * step.tokens, ones * step.length, tables, _PAGE, ones.cumsum() - 1)
    positions = torch.arange(step.length - step.tokens, step.length, dtype=torch.int32).repeat(step.sequences)
    slots = torch.arange(step.sequences, dtype=torch.int32).repeat_interleave(step.tokens)
    metadata = AttentionMetadata(positions, slots, slots * step.length + positions, torch.tensor(tables))
    selection = Selection(torch.empty(len(positions), _SELECTED, dtype=torch.int32), 1)
    gpu.select_best(torch.rand(len(positions), step.length), metadata, selection, 0, _PAGE)
    return host_metadata, metadata, selection


def _time_us(context: RankContext[Any], step: _Step) -> tuple[float, list[Exchanged]]:
    """Also returns its exchanges. Decodes go through many layers, so that L2 doesn't serve the cache."""
    group, (host_metadata, metadata, selection) = context.context_group, _lay_out(step)
    assert isinstance(group, LocalGroup)
    shape = (host_metadata.pages.size, min(78, 128 // step.sequences) if step.tokens == 1 else 2, _PAGE // group.size)
    latents, rope_keys = (
        torch.randn(*shape, 512, dtype=_BF16).to(context.kv_dtype),
        torch.randn(*shape, 64, dtype=_BF16),
    )
    parallel = ContextParallel(context, GATHERED_TOKENS)
    parallel.plan(host_metadata)
    q = parallel.new_queries(torch.empty(len(metadata.positions), 64 // _RANKS, 0, dtype=_BF16), 576).normal_()
    caches = map(MlaCache, latents.unbind(1), rope_keys.unbind(1))
    attend = parallel.attend if group.size > 1 else gpu.mla_attention
    calls = [partial(attend, q, cache, metadata, selection, 1 / 16) for cache in caches]
    calls[0]()
    exchanges = list(group.link.exchanged)
    return median(microseconds(calls)), exchanges


def main() -> None:
    torch.set_default_device(device := torch.device("cuda", 0))
    with tempfile.TemporaryDirectory() as folder:
        config = read_config(write_config("glm-5.2-rank", Path(folder), num_attention_heads=64))
    print("| Step | Cache | Undivided, µs | Divided by 8, µs | Ratio | Exchanges | MB received | On links, µs |")
    print("|---|---|---|---|---|---|---|---|")
    for kv_dtype, name in ((_BF16, "bf16"), (FP8, "FP8")):
        for step in _STEPS:
            # The last rank has the tokens that see the most.
            groups = (LocalGroup(size - 1, size) for size in (1, _RANKS))
            contexts = (RankContext(config, Group(0, _RANKS), group, gpu, device, _BF16, kv_dtype) for group in groups)
            (whole_us, _), (divided_us, exchanges) = (_time_us(context, step) for context in contexts)
            link_us = sum(exchange.link_us for exchange in exchanges)
            megabytes = sum(exchange.received_bytes for exchange in exchanges) / 1e6
            print(
                f"| {step.name} | {name} | {whole_us:,.1f} | {divided_us:,.1f} | {divided_us / whole_us:.2f} | "
                f"{len(exchanges)} | {megabytes:,.2f} | {link_us:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
