"""How much of the prompts one step may take, in tokens and in time. No torch."""

import math
import sys
import time
from collections.abc import Callable

from glm_ray.ipc.requests import SHORT_TURN_TOKENS
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.models.step_time import StepTime
from glm_ray.scheduler.sequence import Sequence

QUIET_S = 60.0  # with no stream and no short turn, after which chunks are whole
MIN_STEP_TOKENS = 64  # of prompts, however long they take
_LONG_STEP_SHARE = 1 / 8  # of the target

# The most tokens that a step's chunks may have together, given how many tokens of context lie before one of them.
TokenBudget = Callable[[int], int]


def no_token_budget(context_tokens: int) -> int:
    return sys.maxsize


class StepTarget:
    """How long a step with a prompt in it should take. Streams wait that long for a token, and new turns to begin."""

    def __init__(self, step_time: StepTime, clock: Callable[[], float] = time.monotonic) -> None:
        self.step_time, self.clock = step_time, clock
        self._seconds: float | None = None
        self._quiet_from_s = math.inf
        self._fewest_timed_tokens, self._fewest_timed_s = sys.maxsize, 0.0  # of the step with the fewest in its chunks

    @property
    def is_set(self) -> bool:
        return self._seconds is not None

    def set(self, seconds: float | None) -> None:
        """None: chunks are always whole, as they are until the first call."""
        if self._seconds is None:
            self.note_stream()
        self._seconds = seconds

    def note_stream(self) -> None:
        self._quiet_from_s = self.clock() + QUIET_S

    def note_prompt(self, work_tokens: int) -> None:
        if work_tokens <= SHORT_TURN_TOKENS:
            self.note_stream()

    def prompt_s(self, streams: list[Sequence]) -> float:
        """The time for chunks beside these. Where the rest takes over half of the target, chunks get as much again."""
        if self._seconds is None or self.clock() >= self._quiet_from_s:
            return math.inf
        base_s = self.step_time.base_s(len(streams), sum(sequence.scheduled for sequence in streams))
        return max(self._seconds - base_s, base_s)

    def trial_tokens(self) -> int:
        """If every timed step was far too long, only a shorter one can tell fixed costs from the tokens'."""
        is_in_doubt = self._seconds is not None and self._fewest_timed_s > 2 * self._seconds
        if is_in_doubt and self._fewest_timed_tokens > MIN_STEP_TOKENS:
            return max(MIN_STEP_TOKENS, self._fewest_timed_tokens // 8)
        return sys.maxsize

    def is_long(self, step: SchedulerOutput) -> bool:
        """Whether no step should be planned while this one runs, so that what arrives meanwhile can join the next."""
        if self._seconds is None or not (step.token_ids or step.encodes):
            return False
        if len(step.token_ids) > SHORT_TURN_TOKENS:  # so that it is timed, however low the estimate is
            return True
        encoding_s = self.step_time.rates.token * step.encoder_tokens
        return self.step_time.step_s(step.query_lens, step.lengths) + encoding_s > _LONG_STEP_SHARE * self._seconds

    def learn(self, step: SchedulerOutput, seconds: float) -> None:
        """From a step that ran by itself. One that encodes says nothing certain of the model's rates."""
        if self._seconds is not None and step.token_ids and not step.encodes and seconds > 0:
            self.step_time.learn(step.query_lens, step.lengths, seconds)
            if len(step.token_ids) <= self._fewest_timed_tokens:
                self._fewest_timed_tokens, self._fewest_timed_s = len(step.token_ids), seconds


class ChunkBudget:
    """What one step has left for chunks."""

    def __init__(
        self, max_tokens: int, token_budget: TokenBudget, target: StepTarget | None, streams: list[Sequence]
    ) -> None:
        self._token_budget, self._max_tokens = token_budget, min(max_tokens, token_budget(0))
        self._max_s = target.prompt_s(streams) if target else math.inf
        self._step_time = None
        if target and self._max_s < math.inf:
            self._step_time, self._max_tokens = target.step_time, min(self._max_tokens, target.trial_tokens())
        self._used_tokens, self._used_s = 0, 0.0
        self.is_spent = self._max_tokens <= 0

    def take_blocks(self, block_tokens: int, wanted_blocks: int, share: float) -> int:
        """As `take`, for blocks of the vision tower that each cost so many tokens. An empty step has room for one."""
        room_tokens = math.ceil(share * self._max_tokens) - self._used_tokens
        token_s = self._step_time.rates.token if self._step_time else 0.0
        if token_s:
            room_tokens = min(room_tokens, int((share * self._max_s - self._used_s) / token_s))
        fewest_blocks = 1 if share and not self._used_tokens else 0
        num_blocks = min(wanted_blocks, max(fewest_blocks, room_tokens // block_tokens))
        self._used_tokens += num_blocks * block_tokens
        self._used_s += num_blocks * block_tokens * token_s
        self.is_spent = self._used_tokens >= self._max_tokens
        return num_blocks

    def take(self, context_tokens: int, wanted_tokens: int, share: float) -> int:
        """Returns how many of these tokens fit, if the step's chunks so far may fill `share` of it."""
        self._max_tokens = min(self._max_tokens, self._token_budget(context_tokens))
        num_tokens = min(wanted_tokens, math.ceil(share * self._max_tokens) - self._used_tokens)
        if self._step_time:
            in_time = self._step_time.chunk_tokens(context_tokens, share * self._max_s - self._used_s)
            num_tokens = min(num_tokens, max(in_time, math.ceil(share * MIN_STEP_TOKENS) - self._used_tokens))
        num_tokens = max(0, num_tokens)
        self._used_tokens += num_tokens
        if self._step_time and num_tokens:
            self._used_s += self._step_time.chunk_s(context_tokens, num_tokens)
        self.is_spent = self._used_tokens >= self._max_tokens or (share == 1 and num_tokens < wanted_tokens)
        return num_tokens
