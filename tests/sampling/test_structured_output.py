"""Which thread makes each mask, on a clock that moves only by what a test says a mask takes."""

import random
import threading
import time
from concurrent.futures import wait
from types import SimpleNamespace

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from glm_ray.ipc.requests import Request
from glm_ray.sampling import structured_output
from glm_ray.sampling.structured_output import Grammar, StructuredOutput
from glm_ray.scheduler.sequence import Sequence, Status
from tests.support.checkpoints import byte_tokenizer
from tests.support.families import EOS_IDS

LETTER = byte_tokenizer().token_to_id("a")


class Replica:
    """Sequences under these grammars, one step ahead as on a GPU, with background threads that are always in time."""

    def __init__(self, monkeypatch, sources):
        self.tokenizer = LLTokenizer(byte_tokenizer().to_str(), 301, EOS_IDS)
        self.owner = StructuredOutput(301, self.tokenizer)
        self.sequences = [Sequence(Request(str(index), [1], 999), 999) for index in range(len(sources))]
        self.grammars = [self.owner.add(*pair, 1) for pair in zip(self.sequences, sources, strict=True)]
        self.mask_s = dict.fromkeys(self.grammars, 0.0)
        self._clock, self._in_flight = threading.local(), []
        consume = Grammar.consume

        def timed_consume(grammar, tokens):
            self._clock.now_s = self.now_s() + self.mask_s[grammar]
            consume(grammar, tokens)

        monkeypatch.setattr(Grammar, "consume", timed_consume)
        monkeypatch.setattr(structured_output, "time", SimpleNamespace(monotonic=self.now_s, thread_time=self.now_s))
        wait([grammar.compiled.matcher for grammar in self.grammars])
        self.step()  # starts the first masks
        self.step()

    def now_s(self):
        return getattr(self._clock, "now_s", 0.0)

    def step(self):
        """Returns what the step's thread spent on masks."""
        wait([grammar.background_job for grammar in self.grammars if grammar.background_job])
        self.owner.refresh()
        planned = [sequence for sequence in self.sequences if not sequence.paused and not sequence.has_ended]
        for sequence in planned:
            sequence.status = Status.DECODING
            sequence.scheduled += 1
        for sequence in self._in_flight:
            sequence.tokens.append(LETTER)
        self._in_flight, started_s = planned, self.now_s()
        self.owner.make_masks({sequence: [] for sequence in planned})
        return self.now_s() - started_s

    def run(self, num_steps):
        """Returns the time of each step, and how many steps each sequence was in."""
        before = [sequence.scheduled for sequence in self.sequences]
        times_s = [self.step() for _ in range(num_steps)]
        return times_s, [sequence.scheduled - count for sequence, count in zip(self.sequences, before, strict=True)]


def distinct(count):
    return [f"start: /a*/ // {index}" for index in range(count)]


def test_usual_masks_pause_nobody_however_many_they_are(monkeypatch):
    replica = Replica(monkeypatch, distinct(1) * 100)
    replica.mask_s = dict.fromkeys(replica.grammars, 0.00009)
    assert replica.run(10)[1] == [10] * 100


def test_masks_that_are_late_only_together_delay_one_step_and_then_their_own_sequences(monkeypatch):
    replica = Replica(monkeypatch, distinct(1) * 12)
    replica.mask_s |= dict.fromkeys(replica.grammars[:10], 0.001)
    (first_s, *later_s), counts = replica.run(31)
    assert first_s == pytest.approx(0.01) and later_s == pytest.approx([0.002] * 30)
    assert counts == [31] * 2 + [11] * 8 + [31] * 2

    replica.mask_s = dict.fromkeys(replica.grammars, 0.0)
    replica.run(5)
    assert replica.run(10)[1] == [10] * 12


@pytest.mark.parametrize("num_others", [1, 40])
def test_a_slow_mask_pauses_the_sequences_that_share_its_lexer_and_no_others(monkeypatch, num_others):
    source, *others = distinct(1 + num_others)
    replica = Replica(monkeypatch, [source, source, *others])
    replica.mask_s[replica.grammars[0]] = 0.01
    assert replica.step() == pytest.approx(0.01)
    assert replica.run(3)[0] == [0] * 3  # if it was one of a batch, it is found now
    assert replica.run(30) == ([0] * 30, [10, 10] + [30] * num_others)

    replica.sequences[0].status = Status.ENDED
    replica.run(4)
    assert replica.run(10)[1][1] == 10


def test_background_threads_take_turns_at_a_lexer(monkeypatch):
    make_mask, inside, crowds = Grammar.make_mask, set(), []

    def slowly(grammar, tokens):
        inside.add(grammar)
        time.sleep(0.02)
        crowds.append(len(inside))
        inside.remove(grammar)
        make_mask(grammar, tokens)

    monkeypatch.setattr(Grammar, "make_mask", slowly)
    Replica(monkeypatch, distinct(1) * 4)
    assert crowds == [1] * 4


def test_masks_are_the_same_alone_and_in_batches_and_no_batch_has_a_grammar_twice(monkeypatch):
    choose, letters = random.Random(0), "bcdefghijklmnopqrstu"
    sources = [f"start: /(a[a{letter}]){{99}}/" for letter in sorted(letters * 2 + letters[:3])]
    replica, batches, make_together = Replica(monkeypatch, sources), [], StructuredOutput._make_together

    def record(owner, jobs):
        batches.append([job.grammar.compiled for job in jobs])
        make_together(owner, jobs)

    monkeypatch.setattr(StructuredOutput, "_make_together", record)
    for _ in range(4):
        for sequence in replica.sequences:
            sequence.tokens.extend([LETTER] * choose.randint(1, 2))
        drafts = {sequence: [LETTER] * choose.randint(0, 2) for sequence in replica.sequences}
        replica.owner.make_masks(drafts)
        for sequence, grammar, source in zip(replica.sequences, replica.grammars, sources, strict=True):
            for depth, mask in enumerate([grammar.mask, *grammar.draft_masks][: 1 + len(drafts[sequence])]):
                matcher = LLMatcher(replica.tokenizer, source)
                assert matcher.consume_tokens(sequence.tokens[1:].tolist() + drafts[sequence][:depth])
                assert np.array_equal(mask, np.frombuffer(matcher.compute_bitmask(), np.int32))
    assert [len(set(batch)) for batch in batches if len(batch) > 1] == [20] * 8
    assert {len(batch) for batch in batches} == {1, 20}
