"""Who goes first, with how many tokens, and who gives way. No torch.

A new policy is a class with the methods of `SchedulingPolicy`, which `Scheduler` takes as `policy`. It only chooses:
the scheduler keeps the limits on tokens and memory whatever the policy says. A sequence that is decoding is in every
step, so the choices concern prompts.

It sees only requests that Admission has reserved memory for. The others wait in `admission/queue.py`, in its own order.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Protocol

from glm_ray.scheduler.sequence import Sequence


class SchedulingPolicy(Protocol):
    def order(self, running: list[Sequence], waiting: Iterable[Sequence]) -> Iterable[Sequence]:
        """The order in which these sequences are offered a chunk of the next step, until the step is full.

        `running` are catching up, and come in the order in which they started. `waiting` have no memory yet, and come
        in order of arrival, behind any that were preempted. If one of them finds no room, no later one starts in this
        step. A policy that reorders them must itself see that none starves.
        """

    def chunk_size(self, sequence: Sequence, max_tokens: int) -> int:
        """How many tokens the sequence computes in this step, from 0 up to `max_tokens`.

        That bound is what the sequence has left to compute, or what room the step has left, whichever is less.
        """

    def choose_victim(self, running: list[Sequence]) -> Sequence:
        """The one to preempt when a decoding sequence finds no page. They come in the order in which they started."""


class FirstComeFirstServed:
    def order(self, running: list[Sequence], waiting: Iterable[Sequence]) -> Iterable[Sequence]:
        return chain(running, waiting)

    def chunk_size(self, sequence: Sequence, max_tokens: int) -> int:
        return max_tokens

    def choose_victim(self, running: list[Sequence]) -> Sequence:
        return running[-1]
