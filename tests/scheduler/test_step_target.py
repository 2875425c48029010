"""Chunks are sized by time, so that streams and short turns never wait long."""

import numpy as np
import pytest

from glm_ray.ipc.admission import Scheduling
from glm_ray.models.step_time import Rates, StepTime
from glm_ray.scheduler.budget import MIN_STEP_TOKENS, QUIET_S
from tests.support.timed_replica import RATES, TARGET_S, TimedReplica

LONG = 131072


def longest_gap_s(replica, stream, skipped=0):
    return np.diff(replica.token_times[stream.id][skipped:]).max()


def chunk_lengths(replica):
    return [len(step.token_ids) for step in replica.steps if step.token_ids]


@pytest.mark.parametrize("turn_after_s", [0.05, 1.13, 3.3, 6.07])
def test_behind_a_cold_prompt_a_cached_turn_starts_within_two_steps_and_a_stream_waits_for_one(turn_after_s):
    alone, replica = TimedReplica(serves=False), TimedReplica()
    alone_s = alone.run_until_started(alone.add(LONG))
    stream, session = replica.add(100, max_tokens=10_000), replica.add(60_000)
    replica.run_until_started(stream, session)
    cold, turn = replica.add(LONG), replica.add(1024, turn_after_s, prefix=session.prompt)
    assert replica.run_until_started(cold, turn) <= 2.05 * TARGET_S
    assert longest_gap_s(replica, stream) <= 1.05 * TARGET_S
    assert alone_s < replica.first_token_s(cold) < 1.2 * alone_s


@pytest.mark.parametrize("wrong_by", [0.02, 0.4, 3.0, 30.0])
def test_a_wrong_first_estimate_is_put_right_within_a_few_steps(wrong_by):
    replica = TimedReplica(wrong_by=wrong_by)
    stream = replica.add(100, max_tokens=10_000)
    replica.run_until_started(stream, replica.add(LONG, 0.5))
    gaps = [gap for gap in np.diff(replica.token_times[stream.id]) if gap > 0.031]
    assert 0.8 * TARGET_S < np.median(gaps) <= max(gaps[3:]) < 1.25 * TARGET_S


@pytest.mark.parametrize("factor", [10, 30, 300])
def test_tokens_that_cost_far_more_than_was_thought_are_not_taken_for_a_fixed_cost(factor):
    replica = TimedReplica()
    replica.scheduler.target.step_time = StepTime(RATES._replace(token=RATES.token / factor, pair=RATES.pair / factor))
    replica.run_until_started(replica.add(LONG))
    times_s = [StepTime(RATES).step_s(step.query_lens, step.lengths) for step in replica.steps]
    assert 0.8 * TARGET_S < np.median(times_s) <= max(times_s[5:]) < 1.5 * TARGET_S


def test_a_step_that_was_held_up_hardly_changes_the_estimate():
    step_time = StepTime(RATES)
    expected_s = step_time.step_s([3000], [50_000])
    for factor in [1] * 5 + [20]:
        step_time.learn([3000], [50_000], expected_s * factor)
    assert step_time.step_s([3000], [50_000]) == pytest.approx(expected_s, rel=0.05)


@pytest.mark.parametrize("context", [0, 5000, LONG])
def test_a_chunk_is_the_longest_that_fits_its_time(context):
    step_time = StepTime(Rates(0.01, 0.02, 3e-5, 1e-9, 1e-7))
    num_tokens = step_time.chunk_tokens(context, 0.15)
    assert step_time.chunk_s(context, num_tokens) <= 0.15 < step_time.chunk_s(context, num_tokens + 1)


def test_chunks_are_whole_only_after_a_minute_with_no_stream_and_no_short_turn():
    replica = TimedReplica()

    def longest_chunk(after_s):
        replica.steps.clear()
        replica.run_until_started(replica.add(40_000, after_s))
        return max(chunk_lengths(replica))

    assert longest_chunk(0) < 6000 and longest_chunk(QUIET_S - 10) < 6000 and longest_chunk(10) == 16384
    replica.run_until_started(replica.add(100))
    assert longest_chunk(QUIET_S - 10) < 6000 and longest_chunk(10) == 16384
    replica.run_until_started(replica.add(20_000, max_tokens=4))
    assert longest_chunk(5) < 6000


@pytest.mark.parametrize("values", [{"serves": False}, {"target_s": None}])
def test_a_batch_and_a_replica_without_a_target_take_whole_chunks(values):
    replica = TimedReplica(**values)
    replica.run_until_started(replica.add(100, max_tokens=100), replica.add(40_000, 0.1))
    assert chunk_lengths(replica) == [100, 16384, 16384, 40_000 - 2 * 16384]


def test_a_new_target_holds_from_the_next_step():
    replica = TimedReplica()
    stream, cold = replica.add(100, max_tokens=10_000), replica.add(LONG)
    while replica.now_s < 2:
        replica.step()
    replica.scheduler.follow(Scheduling(0.08, False))
    skipped = len(replica.token_times[stream.id])
    replica.run_until_started(cold)
    assert longest_gap_s(replica, stream, skipped) == pytest.approx(0.08, rel=0.05)


def test_a_target_that_no_step_can_meet_leaves_prompts_half_of_the_time():
    replica = TimedReplica(target_s=1e-6)
    alone_s = StepTime(RATES).step_s([20_000], [20_000])
    assert replica.run_until_started(replica.add(20_000)) < 2.1 * alone_s
    assert min(chunk_lengths(replica)[:-1]) >= MIN_STEP_TOKENS
