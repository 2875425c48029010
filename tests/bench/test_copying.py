"""How `benchmarks.copying` counts steps and compares times."""

from benchmarks.copying import Pair, Reply, Task, answer_in_turn, row
from glm_ray import LLM, SamplingParams

SIZES = {"device": "cpu", "max_model_len": 256, "max_total_tokens": 512, "max_num_seqs": 2}


def test_a_step_counts_once_however_many_tokens_it_gives(checkpoint):
    folder = checkpoint(drafts=True).folder
    task = Task("Say something.", SamplingParams(temperature=0, max_tokens=25, ignore_eos=True))
    with LLM(folder, **SIZES) as plain_llm, LLM(folder, **SIZES, speculative_tokens=3) as drafting_llm:
        pairs = answer_in_turn(plain_llm, drafting_llm, task, repeats=2)
    assert [pair.plain.decode_steps for pair in pairs] == [24, 24]
    assert all(pair.drafted.decode_steps < pair.drafted.decoded_tokens == 24 for pair in pairs)


def test_the_cost_is_not_moved_by_drift_or_by_one_slow_reply():
    def pair(plain_s, drafted_s, last_id=3):
        return Pair(Reply("", [1, 2, 3], 2, plain_s), Reply("", [1, 2, last_id], 1, drafted_s))

    pairs = [pair(0.2, 0.204), pair(0.4, 0.408), pair(0.6, 0.612), pair(0.8, 0.816), pair(0.2, 5, last_id=4)]
    assert row("a", pairs) == "| a | 2.00 | 200.000 | 306.000 | +2.0% | +2.0% to +2.0% | 4 of 5 |"
