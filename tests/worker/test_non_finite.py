"""Logits that are NaN or infinite: of one request, and of every one."""

import math

import numpy as np
import pytest

from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import Request
from glm_ray.replica.engine import Engine
from glm_ray.replica.local import local_worker
from glm_ray.scheduler.batch import ModelRunnerOutput
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.checkpoints import damaged_copy, random_prompt
from tests.support.comparison import SMALL_SIZES
from tests.support.engines import gpu_config, start
from tests.support.families import FAMILIES
from tests.support.simulated_ranks import (
    PAGE,
    Device,
    always_drafting,
    expected_output,
    run_despite_refusals,
    with_drafts,
)

BAD = 298  # a token whose embedding holds a NaN, and which these prompts never lead to
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "page_size": 64, "max_prefill_tokens": 256, "shards_per_gpu": 8}


def ids(outputs):
    return {name: [token.token_id for token in tokens] for name, tokens in outputs.items()}


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_only_that_request_fails_and_it_leaves_nothing_behind(checkpoint, tmp_path, on_gpu, family, drafts):
    model = checkpoint("block", drafts=True, **gpu_config(family)) if on_gpu else checkpoint(None, family, drafts=True)
    folder = damaged_copy(model.folder, tmp_path, "embed_tokens.weight", (BAD, 0))
    values = (
        SMALL_SIZES | (ON_GPU if on_gpu else {}) | {"mode": "colocated", "max_num_seqs": 8, "max_total_tokens": 2048}
    )
    values |= {"speculative_tokens": drafts, "adaptive_speculation": False}
    worker = local_worker(Settings.parse(values | {"model": str(folder), "tensor_parallel_size": 1}))
    engine, chunk = Engine(worker.new_scheduler(), worker.runner.launch), values["max_prefill_tokens"]
    cache = worker.runner.cache
    cache.regions[0].memory.zero_()
    clean, beside = random_prompt(2 * chunk + 5), Request("beside", random_prompt(20), 12)

    # It also comes last, since DSA may never select the first.
    outputs = run_despite_refusals(engine, [beside, Request("bad", [*clean, BAD, *random_prompt(chunk), BAD], 5)])
    [refusal] = engine.refused
    assert (refusal.request_id, refusal.status, refusal.cause) == ("bad", 500, "non_finite_logits")
    assert "not finite" in refusal.reason and outputs["bad"] == [] and len(outputs["beside"]) == 12
    assert engine.scheduler.kv_cache.pool.available == engine.scheduler.limits.num_pages
    paged = [view for view in cache.views.values() if len(view) == len(cache.regions[0].memory)]
    assert not any(view[: cache.spare_page].float().isnan().any() for view in paged)  # only padding reads the spare

    later = engine.generate([Request("later", clean, 8), *(Request(str(n), [n] * n, 8) for n in range(1, 6))])
    assert later["later"][0].cached_tokens == 0 and len(engine.refused) == 1
    if not on_gpu:  # in bfloat16 a token may depend on the batch
        undamaged = start(model.folder).generate([beside, Request("later", clean, 8)])
        assert ids(undamaged) == ids({"beside": outputs["beside"], "later": later["later"]})


@pytest.mark.parametrize(("name", "value"), [("0.self_attn.o_proj.weight", math.nan), ("lm_head.weight", math.inf)])
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_they_fail_the_start(checkpoint, tmp_path, on_gpu, name, value):
    model = checkpoint(**gpu_config()) if on_gpu else checkpoint()
    folder = damaged_copy(model.folder, tmp_path, name, (3, slice(16) if value == math.inf else 5), value)
    with pytest.raises(DeploymentError, match=r"not finite.*weights"):
        start(folder, **(ON_GPU | {"max_total_tokens": 2048, "max_num_seqs": 8} if on_gpu else {}))


def simulated(spoil, drafts=0, has_state=False):
    """An engine whose samples pass through `spoil`."""
    limits = with_drafts(Limits(PAGE, 16, 16 * PAGE, 10, 4, has_state, 4 if has_state else 0), drafts)
    device = Device(limits)

    def launch(step):
        launched = device.launch(step)
        wait, launched.wait = launched.wait, lambda: spoil(step, wait())
        return launched

    return Engine(Scheduler(limits, always_drafting(drafts)), launch)


def test_a_rejected_drafts_nan_fails_nothing_but_keeps_its_pages_out_of_the_cache():
    def spoil(step, samples):
        if step.drafts and samples.accepted[0] < step.query_lens[0] - 1:
            samples.logprobs[step.query_lens[0] - 1] = math.nan
        return samples

    engine, request = simulated(spoil, drafts=3), Request("a", [1] * 9, 20)
    assert ids(engine.generate([request])) == {"a": expected_output(request)} and not engine.refused
    assert engine.generate([Request("b", request.prompt, 1)])["b"][0].cached_tokens == 0


def test_a_prompt_whose_scores_are_not_finite_fails_though_its_last_token_is_sound():
    def spoil(step, samples):
        scores = np.zeros((len(step.scored_indices), 1, 2), np.float32)
        scores[:1] = math.nan
        return ModelRunnerOutput(*samples[:3], scores)

    engine = simulated(spoil)
    assert run_despite_refusals(engine, [Request("a", [1, 2, 3], 2, prompt_logprobs=0)]) == {"a": []}
    assert [refusal.cause for refusal in engine.refused] == ["non_finite_logits"]


def test_its_checkpoints_of_recurrent_state_are_dropped_too():
    def spoil(step, samples):
        return samples._replace(logprobs=[math.nan if step.lengths == [13] else 0.0])

    engine = simulated(spoil, has_state=True)
    run_despite_refusals(engine, [Request("a", [1] * 13, 2)])
    assert engine.refused and engine.scheduler.kv_cache.state_blocks_in_use == 0
