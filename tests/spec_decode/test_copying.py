"""Drafts from a request's own tokens, alone and beside the draft layer's. Random models often repeat themselves."""

import numpy as np
import pytest
from msgspec.structs import replace

from glm_ray.ipc.requests import LogitsProcessing, Request, Sampling
from glm_ray.replica.engine import Engine
from glm_ray.worker.pending_output import PendingOutput
from tests.support.checkpoints import random_prompt
from tests.support.comparison import CHUNK
from tests.support.engines import generate, start
from tests.support.families import FAMILIES, full_unless
from tests.support.logits_processing import assert_same_scores, processors
from tests.support.speculation import ids, replay_by_running_again, worker_for

FEW_TOKENS = LogitsProcessing(logit_bias={7: 30.0, 8: 30.0, 9: 30.0})
QUICK_METHODS = {"glm4_moe": "auto", "glm4_moe_lite": "ngram", "glm_moe_dsa": "auto", "glm5_next": "ngram"}


def recording_engine(model, method, drafts=5, graphs=False, **settings):
    worker = worker_for(model, speculative_method=method, speculative_tokens=drafts, **settings)
    if graphs:
        worker.runner.capture_decode_graphs()
    steps = []

    def launch(step):
        steps.append(step)
        return worker.runner.launch(step)

    return Engine(worker.new_scheduler(), launch, processors=processors()), steps


def with_its_own_output(plain, length):
    prompt = random_prompt(length)
    return prompt + ids(generate(plain, [prompt], 25))[0] + prompt[-9:]


@pytest.mark.parametrize(
    ("family", "method"),
    [
        full_unless(QUICK_METHODS[family] == method, family, method)
        for family in FAMILIES
        for method in ("ngram", "auto")
    ],
)
def test_tokens_are_those_without_drafts_when_steps_are_padded_read_late_and_hold_prompts(
    checkpoint, monkeypatch, family, method
):
    model = checkpoint(None, family, drafts=True)
    plain = start(model.folder, processors())
    scored = Request("late", random_prompt(3 * CHUNK + 1), 3, prompt_logprobs=1)
    requests = [
        Request("greedy", with_its_own_output(plain, 9), 30),
        Request("seeded", [7, 8, 9] * 3, 24, Sampling(0.7, seed=1), logits_processing=FEW_TOKENS),
        Request("short", with_its_own_output(plain, 12), 4),
        scored,
        Request("later", [7, 8] * CHUNK, 9, Sampling(1.0, seed=2), logits_processing=FEW_TOKENS),
    ]
    expected = plain.generate(requests)
    replay_by_running_again(monkeypatch)
    monkeypatch.setattr(PendingOutput, "done", lambda _: False)
    engine, steps = recording_engine(model, method, graphs=True, max_num_seqs=3, mode="colocated")
    found = engine.generate(requests)
    assert ids(found.values()) == ids(expected.values())
    logprobs = ([token.logprob for tokens in outputs.values() for token in tokens] for outputs in (found, expected))
    np.testing.assert_allclose(*logprobs, atol=1e-3)
    assert_same_scores(scored, found, expected)

    copying = [step for step in steps if step.drafts and any(step.drafts.copied)]
    assert any(len(step.token_ids) > 1 for step in copying) and any(any(step.drafts.in_flight) for step in copying)
    assert any(step.proposal_depth for step in copying) == (method == "auto")
    assert 0 < engine.scheduler.accepted_tokens < engine.scheduler.drafted_tokens


@pytest.mark.parametrize("is_read_late", [False, True])
def test_drafts_grow_with_the_match_and_all_of_a_true_copy_is_accepted(checkpoint, monkeypatch, is_read_late):
    """The grammar makes the model copy. With a step in flight, the host can only guess where the copy has got to."""
    monkeypatch.setattr("glm_ray.sampling.structured_output._SLOW_MASK_S", 60)
    monkeypatch.setattr(PendingOutput, "done", lambda _: not is_read_late)
    passage = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    engine, steps = recording_engine(checkpoint(num_nextn_predict_layers=0), "ngram", 7)
    request = Request("a", [1], 52, logits_processing=LogitsProcessing(grammar=f"start: /{passage}/"))
    [copy] = ids(engine.generate([request]).values())
    steps.clear()
    before = engine.scheduler.drafted_tokens
    assert ids(engine.generate([replace(request, prompt=[*copy, 1])]).values()) == [copy]
    counts = [step.query_lens[0] - 1 for step in steps if step.drafts]
    assert counts[0] == 2 and counts[-3:-1] == [7, 7] and len(steps) < 16
    assert engine.scheduler.accepted_tokens == engine.scheduler.drafted_tokens - before == sum(counts)


def test_where_nothing_matches_every_step_is_a_plain_one(checkpoint):
    engine, steps = recording_engine(checkpoint(), "ngram", adaptive_speculation=True)
    generate(engine, [random_prompt(30)], 40, temperature=100.0, seed=0)
    assert len(steps) == 40 and not any(step.drafts for step in steps)


@pytest.mark.parametrize(("method", "layers"), [("ngram", 1), ("auto", 0)])
def test_copying_loads_no_draft_layer(checkpoint, method, layers):
    model = checkpoint(num_nextn_predict_layers=layers)  # which has none of that layer's tensors
    copying, plain = worker_for(model, speculative_method=method), worker_for(model, speculative_tokens=0)
    assert copying.kv_format_id == plain.kv_format_id and not copying.runner.limits.has_draft_layer
