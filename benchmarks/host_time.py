"""Times rank 0's own work for an agent's turn and for a decode step, with no GPU: python -m benchmarks.host_time

The engine, the scheduler, the page tables and the inputs are real. The model and the host cache's copies take no time.
Times are the thread's processor time.
"""

import random
import time
from collections.abc import Iterator
from itertools import pairwise, product
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch

from benchmarks import report
from glm_ray.config.parallel import ParallelLayout
from glm_ray.ipc.admission import Limits, Scheduling
from glm_ray.ipc.host_cache import HostLoad, HostProgress, HostStore
from glm_ray.ipc.requests import Request
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.batch import ModelRunnerOutput
from glm_ray.scheduler.drafting import Drafter
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.spec_decode.draft_length import DraftChoice, DraftLength
from glm_ray.worker.inputs import InputBuffers
from glm_ray.worker.page_tables import PageTables

K, PAGE_TOKENS = 1024, 64
_VOCAB_SIZE, _NUM_PAGES, _CPU = 150_000, 16 * K, torch.device("cpu")


class Features(NamedTuple):
    state: bool = False
    host_cache: bool = False
    ngram: bool = False

    def __str__(self) -> str:
        return ", ".join(name.replace("_", " ") for name, is_on in self._asdict().items() if is_on) or "pages only"


class _InstantCopier:
    def __init__(self, num_host_pages: int) -> None:
        self._progress = HostProgress(pinned_pages=num_host_pages)

    def start(self, order: HostLoad | HostStore) -> None:
        is_load, (loads, stores) = isinstance(order, HostLoad), (self._progress.loads, self._progress.stores)
        self._progress = HostProgress(loads + is_load, stores + (not is_load), self._progress.pinned_pages)

    def progress(self) -> HostProgress:
        return self._progress


class _NoDrafts:
    """In place of a `DraftLength`. Streams are still indexed and looked up."""

    def choose(self, streams: dict[Any, int], num_seqs: int, num_tokens: int) -> dict[Any, DraftChoice]:
        return dict.fromkeys(streams, DraftChoice(0, False))

    def learn(self, drafted_counts: list[int], accepted_counts: list[int]) -> None:
        pass


class Rank:
    """An engine that schedules as a server's does, over a model that is done at once."""

    def __init__(self, features: Features) -> None:
        limits = Limits(PAGE_TOKENS, _NUM_PAGES, 300 * K, 16 * K, 256, features.state, 64 * features.state)
        if features.host_cache:
            limits.num_host_pages, limits.host_pages_per_checkpoint = 4 * _NUM_PAGES, 8 * features.state
        scheduler = Scheduler(limits, Drafter(cast(DraftLength, _NoDrafts()), 8) if features.ngram else None)
        scheduler.follow(Scheduling(None, False))
        self.engine = Engine(scheduler, self._launch, copier=_InstantCopier(limits.num_host_pages))
        self.launched_at_s: list[float] = []
        cache = SimpleNamespace(spare_slot=limits.max_num_seqs, spare_page=_NUM_PAGES, first_checkpoint=0)
        self._page_tables = PageTables(ParallelLayout(1), limits, _NUM_PAGES, _CPU)
        self._inputs = InputBuffers(limits, cast(KVCacheTensors, cache), self._page_tables, _CPU)
        self._random = random.Random(0)

    def new_tokens(self, count: int) -> list[int]:
        return self._random.choices(range(_VOCAB_SIZE), k=count)

    def _launch(self, step: SchedulerOutput) -> Any:
        if step.new_pages:
            self._page_tables.extend(step.new_pages)
        self._inputs.prepare(step, sum(step.query_lens), is_decode_graph=not step.token_ids)
        self.launched_at_s.append(time.thread_time())
        output = ModelRunnerOutput(list(step.lengths), [0.0] * len(step.slots), None)
        return SimpleNamespace(done=lambda: True, wait=lambda: output)


def turns(rank: Rank, cached_tokens: int, output_tokens: int) -> Iterator[Request]:
    """Each has 1K new tokens after the same history, which has been computed."""
    history = rank.new_tokens(cached_tokens)
    rank.engine.generate([Request("history", history, 1)])
    while True:
        yield Request("turn", history + rank.new_tokens(K), output_tokens)


def _turn_ms(features: Features, cached_tokens: int) -> str:
    rank, to_launch_s, in_all_s = Rank(features), [], []
    for request, _ in zip(turns(rank, cached_tokens, 1 + features.ngram), range(21), strict=False):
        rank.launched_at_s, started_s = [], time.thread_time()
        rank.engine.generate([request])
        in_all_s.append(time.thread_time() - started_s)
        to_launch_s.append(rank.launched_at_s[0] - started_s)
    return f"{median(to_launch_s) * 1e3:.2f} | {median(in_all_s) * 1e3:.2f}"


def _step_ms(features: Features, streams: int, context_tokens: int) -> list[float]:
    """The mean over each page's worth of steps."""
    rank = Rank(features)
    shared = rank.new_tokens(context_tokens - K)
    rank.engine.generate([Request(str(index), shared + rank.new_tokens(K), 600) for index in range(streams)])
    edges_s = rank.launched_at_s[-520:-64:PAGE_TOKENS]
    return [(later - earlier) / PAGE_TOKENS * 1e3 for earlier, later in pairwise(edges_s)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| a turn of 1K tokens, ms | after 64K: to the launch | in all | after 256K: to the launch | in all |")
    print("|---" * 5 + "|")
    for flags in product((False, True), repeat=3):
        features = Features(*flags)
        print(f"| {features} | {_turn_ms(features, 64 * K)} | {_turn_ms(features, 256 * K)} |", flush=True)
    report.heading("a step of 256 streams", "ms")
    for features, context in product((Features(), Features(True, True), Features(True, True, True)), (1, 64)):
        report.row(f"{features}, at {context}K", _step_ms(features, 256, context * K))
