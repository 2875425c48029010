"""Times a prompt on one TP8 rank of GLM-5.2's first 11 layers, with a divided cache: python -m benchmarks.one_rank

There is one GPU, so **local copies of the same size stand in for the collectives**. Each path is timed twice: with
copies that are as fast as they can be, and with copies that last as long as the link would need at 350 GB/s and 8 µs
each. "Hidden" is the part of the link's time that the second run does not add to the first. The copies' own time is in
the first, so even the plain path hides a little. A figure is the median time to the first token, with random weights.

"Host" is the time in which the host launches it all. Where that comes near the others, they show the host's speed.
NCCL's calls would take the host longer than the copies' do.
"""

import argparse
import re
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import report
from benchmarks.local_group import Exchanged, Link, LocalGroup
from benchmarks.slices import GLM_52_RANK8_DEEP, write_config
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.distributed.exchanges import ExchangeStream
from glm_ray.ipc.requests import Request
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.replica.engine import Engine
from glm_ray.worker.pending_output import PendingOutput
from glm_ray.worker.worker import Worker

_RANKS, _CHUNK_TOKENS = 8, 16384
_DIVIDED = ("vocab_size", "num_attention_heads", "intermediate_size", "moe_intermediate_size")


class OneRank:
    def __init__(self, folder: Path, rank: int, kv_cache_dtype: str, max_tokens: int, shards_per_gpu: int) -> None:
        layout = {"tensor_parallel_size": _RANKS, "context_parallel_size": _RANKS, "mode": "colocated"}
        sizes = {"max_prefill_tokens": _CHUNK_TOKENS, "max_model_len": max_tokens + 1, "max_num_seqs": 16}
        cache = {"kv_cache_dtype": kv_cache_dtype, "max_total_tokens": 2 * max_tokens, "prefix_cache": False}
        fixed = {"model": str(folder), "device": "cuda", "dtype": "bfloat16", "load_format": "dummy"}
        settings = Settings.parse(layout | sizes | cache | fixed | {"shards_per_gpu": shards_per_gpu})
        config, device, self.link = read_config(folder), torch.device("cuda", 0), Link()
        worker = Worker(settings, config, "decode", rank, device, lambda _: None)
        self._exchanges = ExchangeStream(device)
        self._group = LocalGroup(rank, _RANKS, exchanges=self._exchanges, link=self.link)
        context_group = LocalGroup(rank, _RANKS, link=self.link)
        worker.context = replace(worker.context, group=self._group, context_group=context_group)
        worker.plan(worker.measure(settings))
        worker.load(folder)
        worker.allocate(worker.join())
        self._worker, self._random = worker, np.random.default_rng(0)
        self._own_token_ids = self._group.share(config.vocab_size, alignment=8)  # no other rank adds an embedding

    def overlap(self, is_on: bool) -> None:
        self._group.exchanges = self._exchanges if is_on else None

    def run_ms(self, num_tokens: int) -> float:
        prompt = self._random.integers(self._own_token_ids.start, self._own_token_ids.stop, num_tokens).tolist()
        engine = Engine(self._worker.new_scheduler(), self._launch)
        self.link.exchanged, self.host_ms = [], 0.0
        started_s = time.perf_counter()
        engine.generate([Request("timed", prompt, 1)])
        return 1e3 * (time.perf_counter() - started_s)

    def _launch(self, step: SchedulerOutput) -> PendingOutput:
        started_s = time.perf_counter()
        pending = self._worker.runner.launch(step)
        self.host_ms += 1e3 * (time.perf_counter() - started_s)
        return pending

    def median_ms(self, num_tokens: int, takes_links_time: bool, repeats: int) -> tuple[float, float]:
        """To the first token, and of the host."""
        self.link.takes_its_time = takes_links_time
        totals, hosts = zip(*((self.run_ms(num_tokens), self.host_ms) for _ in range(1 + repeats)), strict=True)
        return median(totals[1:]), median(hosts[1:])

    def kernel_ms(self, num_tokens: int) -> dict[int, dict[str, float]]:
        """By stream, the time of each kernel and between kernels. One that starts early is not charged meanwhile."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            self.run_ms(num_tokens)
        events = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
        spent: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        last_end_us: dict[int, float] = {}
        for event in sorted(events, key=lambda event: event.time_range.end):
            stream, start_us, end_us = event.device_resource_id, event.time_range.start, event.time_range.end
            name = "cuBLAS" if re.search("nvjet|cublas|xmma", event.name) else event.name[:60]
            free_us = last_end_us.get(stream, start_us)
            spent[stream][f"idle before {name}"] += max(0, start_us - free_us) / 1e3
            spent[stream][name] += (end_us - max(start_us, free_us)) / 1e3
            last_end_us[stream] = end_us
        return spent


def write_model(folder: Path) -> Path:
    return write_config("glm-5.2-rank", folder, **{key: _RANKS * GLM_52_RANK8_DEEP[key] for key in _DIVIDED})


def _link_ms(exchanged: list[Exchanged]) -> float:
    return sum(exchange.link_us for exchange in exchanged) / 1e3


def print_times(rank: OneRank, num_tokens: int, repeats: int) -> None:
    columns = "Fast copies, ms | Exchanges | MB received | On links, ms | Slow copies, ms | Hidden | Host, ms"
    print(f"\n| {num_tokens:,} tokens | {columns} |")
    print("|---|---|---|---|---|---|---|---|")
    for name, overlaps in (("plain", False), ("overlapped", True)):
        rank.overlap(overlaps)
        (fast_ms, host_ms), (slow_ms, _) = (rank.median_ms(num_tokens, is_slow, repeats) for is_slow in (False, True))
        exchanged = rank.link.exchanged
        megabytes, link_ms = sum(exchange.received_bytes for exchange in exchanged) / 1e6, _link_ms(exchanged)
        print(
            f"| {name} | {fast_ms:.1f} | {len(exchanged)} | {megabytes:,.0f} | {link_ms:.1f} | {slow_ms:.1f} | "
            f"{1 - (slow_ms - fast_ms) / link_ms:.0%} | {host_ms:.0f} |",
            flush=True,
        )


def print_profile(rank: OneRank, num_tokens: int) -> None:
    rank.overlap(True)
    for name, rank.link.takes_its_time in (("fast", False), ("slow", True)):
        for stream, spent in rank.kernel_ms(num_tokens).items():
            report.shares(f"stream {stream}, overlapped, with {name} copies", spent)
    by_collective = defaultdict[str, float](float)
    for exchange in rank.link.exchanged:
        by_collective[exchange.collective] += _link_ms([exchange])
    report.shares("the link's time", by_collective)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384], help="of each prompt")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="fp8")
    parser.add_argument(
        "--rank", type=int, choices=range(_RANKS), default=_RANKS - 1, help="the last has the most keys"
    )
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--shards-per-gpu", type=int, default=1, help="how many engines share the GPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rank = OneRank(
            write_model(Path(folder)),
            arguments.rank,
            arguments.kv_cache_dtype,
            max(arguments.tokens),
            arguments.shards_per_gpu,
        )
    print(f"Rank {arguments.rank} of {_RANKS} on {torch.cuda.get_device_name()}. Copies stand in for collectives.")
    for num_tokens in arguments.tokens:
        print_times(rank, num_tokens, arguments.repeats)
    print_profile(rank, arguments.tokens[0])


if __name__ == "__main__":
    main()
