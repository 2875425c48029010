"""What is timed, in the same way for any engine. Prompts are random token ids, and the prefix cache is on.

ttft-Nk      the time to the first token of a new prompt of N x 1,024 tokens
turn-Nk      the same for 1K new tokens after so many that are cached
tpot-N       (the time for 112 tokens - the time for 16) / 96, for N streams after cached prompts of 1K;
             tpot-N-at-32k has longer prompts, and tpot-N-sampled has a temperature of 1 and a top_p of 0.95
burst-N      the time for N requests at once, of 2 tokens in and 128 out
"""

import random
import re
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from benchmarks.race.results import spread

K = 1024
DEFAULT_CELLS = (
    *(f"ttft-{length}k" for length in (1, 4, 16, 64)),
    "turn-64k",
    *(f"tpot-{streams}" for streams in (1, 16, 64, 256)),
    "tpot-64-sampled",
    "tpot-16-at-32k",
    "burst-1024",
)
# Both engines get these. A cell that needs longer requests raises the last.
CHUNK_TOKENS, MAX_STREAMS, MIN_MODEL_LEN = 16 * K, 1024, 68_000
TOP_P = 0.95
_SHORT_OUTPUT_TOKENS, _LONG_OUTPUT_TOKENS, _BURST_OUTPUT_TOKENS = 16, 112, 128
_AGREED_SPREAD, _MAX_EXTRA_RUNS = 0.1, 3
_NAME = re.compile(r"(ttft|turn)-([1-9]\d*)k|tpot-([1-9]\d*)(?:-at-([1-9]\d*)k)?(-sampled)?|burst-([1-9]\d*)")


class Cell(NamedTuple):
    name: str
    kind: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    is_sampled: bool = False

    @property
    def request_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def cached_tokens(self) -> int:
        """Of each prompt."""
        return {"turn": self.prompt_tokens - K, "tpot": self.prompt_tokens - 1}.get(self.kind, 0)


class Reply(NamedTuple):
    token_ids: list[int]
    cached_tokens: int


class Contender(Protocol):
    version: str
    device: str
    cache_tokens: int

    def generate(self, prompts: list[list[int]], output_tokens: int, is_sampled: bool) -> list[Reply]: ...


def parse_cell(name: str) -> Cell:
    if not (match := _NAME.fullmatch(name)):
        raise ValueError(f"{name} is no cell. Some are {', '.join(DEFAULT_CELLS)}")
    kind, length, streams, context, sampled, requests = match.groups()
    if kind:
        return Cell(name, kind, 1, (int(length) + (kind == "turn")) * K, 1)
    if int(streams or requests) > MAX_STREAMS:
        raise ValueError(f"{name} has more streams than the {MAX_STREAMS} that the engines run at once")
    if requests:
        return Cell(name, "burst", int(requests), 2, _BURST_OUTPUT_TOKENS)
    # With one token beyond whole pages, streams start in steps that have graphs, and so compile nothing.
    return Cell(name, "tpot", int(streams), int(context or 1) * K + 1, _LONG_OUTPUT_TOKENS, bool(sampled))


def repeat_until_steady(once: Callable[[], float], clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """Returns the last few figures: fewer if a run is slow. One that is far from the rest gets up to three more runs.

    An engine may compile in the first run, so that counts only where runs are too slow to spare one.
    """
    figures = []
    while True:
        started_s = clock()
        figures.append(once())
        took_s = clock() - started_s
        num_kept, num_dropped = (5, 1) if took_s < 0.25 else (3, 1) if took_s < 2 else (2, 0)
        extra_runs = len(figures) - num_kept - num_dropped
        if extra_runs >= _MAX_EXTRA_RUNS or (extra_runs >= 0 and spread(figures[-num_kept:]) <= _AGREED_SPREAD):
            return figures[-num_kept:]


class Stopwatch:
    """Cells share the prompts that are cached already, since computing them takes longer than most timings."""

    def __init__(self, contender: Contender, vocab_size: int) -> None:
        self.last_replies: list[Reply] = []
        self._contender, self._token_ids, self._random = contender, range(1, vocab_size), random.Random(0)
        self._cached: dict[int, list[list[int]]] = {}  # by length

    def fits(self, cell: Cell) -> bool:
        return cell.streams * cell.request_tokens <= self._contender.cache_tokens

    def warm(self, cell: Cell) -> None:
        """Runs the cell's batch sizes at little cost, so that they are compiled before anything is timed."""
        if cell.kind in ("ttft", "turn"):
            self._seconds([self._new(min(cell.prompt_tokens, 2 * CHUNK_TOKENS))], 1)
        else:
            self._seconds([self._new(2) for _ in range(cell.streams)], _SHORT_OUTPUT_TOKENS, cell.is_sampled)

    def measure(self, cell: Cell) -> list[float]:
        """In seconds."""
        if cell.kind == "ttft":
            return repeat_until_steady(lambda: self._first_token_s(cell.prompt_tokens))
        if cell.kind == "turn":
            [history] = self._cached_prompts(1, cell.cached_tokens)
            return repeat_until_steady(lambda: self._seconds([history + self._new(K)], 1))
        if cell.kind == "tpot":
            prompts = [prompt + self._new(1) for prompt in self._cached_prompts(cell.streams, cell.cached_tokens)]
            return repeat_until_steady(lambda: self._token_s(prompts, cell.is_sampled))
        return repeat_until_steady(
            lambda: self._seconds([self._new(cell.prompt_tokens) for _ in range(cell.streams)], cell.output_tokens)
        )

    def _first_token_s(self, length: int) -> float:
        self._cached[length] = [self._new(length)]
        return self._seconds(self._cached[length], 1)

    def _token_s(self, prompts: list[list[int]], is_sampled: bool) -> float:
        short_s = self._seconds(prompts, _SHORT_OUTPUT_TOKENS, is_sampled)
        long_s = self._seconds(prompts, _LONG_OUTPUT_TOKENS, is_sampled)
        return (long_s - short_s) / (_LONG_OUTPUT_TOKENS - _SHORT_OUTPUT_TOKENS)

    def _cached_prompts(self, count: int, length: int) -> list[list[int]]:
        """One at a time, because vLLM may compile for each size of step that a batch happens to be cut into.

        Each gets one more token, since an engine may save KDA's state only before a prompt's last.
        """
        prompts = self._cached.setdefault(length, [])
        prompts += [self._new(length) for _ in range(count - len(prompts))]
        for prompt in prompts[:count]:
            self._seconds([prompt + self._new(1)], 1)
        return prompts[:count]

    def _new(self, length: int) -> list[int]:
        return self._random.choices(self._token_ids, k=length)

    def _seconds(self, prompts: list[list[int]], output_tokens: int, is_sampled: bool = False) -> float:
        started_s = time.perf_counter()
        replies = self._contender.generate(prompts, output_tokens, is_sampled)
        seconds, self.last_replies = time.perf_counter() - started_s, replies
        if [len(reply.token_ids) for reply in replies] != [output_tokens] * len(prompts):
            raise RuntimeError(f"not all of {len(prompts)} requests got their {output_tokens} tokens")
        return seconds
