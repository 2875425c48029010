"""Speculation in one process, with the reference kernels: drafts must change nothing but the number of steps."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from glm_ray.distributed.group import Group
from glm_ray.errors import DeploymentError
from glm_ray.ipc.requests import LogitsProcessing, Request, Sampling
from glm_ray.models.layers.attention.selector import Selector
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.sequence import Holder, Sequence, Status
from glm_ray.spec_decode.mtp_proposer import MTPProposer
from glm_ray.spec_decode.ngram import NgramIndex
from glm_ray.worker import preflight
from glm_ray.worker.pending_output import PendingOutput
from glm_ray.worker.speculator import Speculator
from tests.support.checkpoints import Checkpoint, byte_tokenizer, random_prompt
from tests.support.comparison import CHUNK, EDGE_LENGTHS, PAGE
from tests.support.engines import assert_greedy, generate, start
from tests.support.families import EOS_IDS, FAMILIES, MLA_FAMILIES, YARN
from tests.support.logits_processing import GRAMMAR, assert_same_scores, follows_grammar, processors
from tests.support.plain_draft import PlainDraft
from tests.support.server import wait_until
from tests.support.speculation import ids, replay_by_running_again, worker_for

PROMPTS = [random_prompt(length) for length in EDGE_LENGTHS]
FEW_PROMPTS = [random_prompt(length) for length in (1, PAGE - 1, PAGE + 1, CHUNK + 1)]


def drafting_engine(model, drafts, processors=None, **settings):
    return start(model.folder, processors, speculative_tokens=drafts, adaptive_speculation=False, **settings)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def assert_some_accepted(engine):
    assert 0.1 < engine.scheduler.accepted_tokens / engine.scheduler.drafted_tokens < 0.9


@pytest.mark.parametrize(
    ("family", "drafts", "prompts"),
    [
        *((family, 3, FEW_PROMPTS) for family in FAMILIES),
        ("glm4_moe", 1, FEW_PROMPTS),
        ("glm4_moe", 7, FEW_PROMPTS),
        *(full(family, drafts, PROMPTS) for family in FAMILIES for drafts in (1, 3, 7)),
    ],
)
def test_greedy_tokens_and_their_log_probabilities_are_the_oracles(checkpoint, family, drafts, prompts):
    """With too few slots, prompts start beside streams that are drafting. The second round finds them cached."""
    model = checkpoint(None, family, drafts=True)
    engine = drafting_engine(model, drafts, max_num_seqs=3, max_state_checkpoints=4 * len(prompts))
    for is_warm in (False, True):
        outputs = generate(engine, prompts, PAGE + 3, top_logprobs=2)
        assert_greedy(model, prompts, outputs)
        for prompt, tokens in zip(prompts, outputs, strict=True):
            assert [token.index for token in tokens] == list(range(PAGE + 3))
            assert all(token.top_logprobs[0] == (token.token_id, token.logprob) for token in tokens)
            assert tokens[0].cached_tokens == ((len(prompt) - 1) // PAGE * PAGE if is_warm else 0)
    assert_some_accepted(engine)


@pytest.fixture
def proposals(monkeypatch):
    """For the first sequence of each speculative step: its length, all its drafts but the last, and their logits."""
    found, propose = [], Speculator.propose

    def recorded_propose(speculator, proposer, num_seqs, depth, max_length, compute_logits):
        logits = []

        def recorded(hidden):
            logits.append(compute_logits(hidden).clone())
            return logits[-1]

        propose(speculator, proposer, num_seqs, depth, max_length, recorded)
        verified = speculator.lay_out(1, 1 + depth)
        if count := int(verified.is_live.sum()) - 1:
            drafts = verified.token_ids[0, 1:count].tolist()
            found.append((int(verified.positions[0, 0]), drafts, torch.stack(logits[:count])[:, 0]))

    monkeypatch.setattr(Speculator, "propose", recorded_propose)
    return found


def assert_plain(model, tokens, proposals):
    """The formula is slow, so it checks four proposals. A late one reads all that earlier steps have cached."""
    assert len(proposals) >= 5
    for length, drafts, logits in (proposals[0], proposals[1], proposals[-3], proposals[-1]):
        torch.testing.assert_close(logits, PlainDraft(model).logits(tokens[: length + 1], drafts), atol=1e-3, rtol=0)


def assert_plain_drafts(model, engine, proposals, prompt, **sampling):
    proposals.clear()
    [output] = generate(engine, [prompt], 24, **sampling)
    assert_plain(model, prompt + ids([output])[0], proposals)
    return output


@pytest.mark.parametrize(
    ("quantisation", "family", "config"),
    [
        *((None, family, {}) for family in ("glm_moe_dsa", "glm5_next")),
        *(full(None, family, {}) for family in ("glm4_moe", "glm4_moe_lite")),
        (None, "glm_moe_dsa", {"index_share_for_mtp_iteration": False, "rope_parameters": YARN}),
        ("channel", "glm4_moe", {"rope_parameters": YARN}),
        full("block", "glm5_next", {}),
    ],
)
def test_the_draft_layers_logits_are_the_formulas(checkpoint, proposals, quantisation, family, config):
    """After chunks, after rejections, and from a cached prefix that another token follows."""
    model = checkpoint(quantisation, family, drafts=True, **config)
    engine, prompt = drafting_engine(model, 3), random_prompt(90)
    assert_plain_drafts(model, engine, proposals, [5], temperature=1.0)
    output = assert_plain_drafts(model, engine, proposals, prompt)
    assert assert_plain_drafts(model, engine, proposals, prompt + ids([output])[0])[0].cached_tokens >= 5 * PAGE
    forked = [*prompt[: 5 * PAGE], prompt[5 * PAGE] ^ 1, 7]
    assert assert_plain_drafts(model, engine, proposals, forked)[0].cached_tokens < 5 * PAGE
    assert_some_accepted(engine)


def test_drafts_go_on_from_the_token_that_a_grammar_chose(checkpoint, proposals, monkeypatch):
    monkeypatch.setattr("glm_ray.sampling.structured_output._SLOW_MASK_S", 60)
    model, request = (
        checkpoint(drafts=True),
        Request("a", random_prompt(9), 24, logits_processing=LogitsProcessing(grammar=GRAMMAR)),
    )
    assert_plain(
        model, request.prompt + ids(drafting_engine(model, 3, processors()).generate([request]).values())[0], proposals
    )


def test_a_grammar_with_slow_masks_gets_no_drafts(checkpoint, monkeypatch):
    monkeypatch.setattr("glm_ray.sampling.structured_output._SLOW_MASK_S", -1)
    engine = drafting_engine(checkpoint(drafts=True), 3, processors())
    [output] = ids(
        engine.generate([Request("a", [1], 40, Sampling(), EOS_IDS, LogitsProcessing(grammar=GRAMMAR))]).values()
    )
    assert follows_grammar(output) and engine.scheduler.drafted_tokens <= 3  # until its first mask has proved slow


def test_a_prompt_that_comes_a_token_at_a_time_is_still_drafted_from_saved_and_scored(checkpoint, proposals):
    model, prompt = checkpoint(None, "glm5_next", drafts=True), random_prompt(PAGE + 3)
    engine, plain = drafting_engine(model, 3, max_prefill_tokens=1), start(model.folder, max_prefill_tokens=1)
    for cached_tokens in (0, PAGE):
        output = assert_plain_drafts(model, engine, proposals, prompt)
        assert_greedy(model, [prompt], [output])
        assert output[0].cached_tokens == cached_tokens
    scored = [Request("a", random_prompt(5), 3, prompt_logprobs=2)]
    assert engine.generate(scored)["a"][0].prompt_scores == plain.generate(scored)["a"][0].prompt_scores != b""


@pytest.mark.parametrize("family", FAMILIES)
def test_pages_and_state_from_prefill_are_all_that_drafting_needs(checkpoint, proposals, family):
    model, request = checkpoint(None, family, drafts=True), Request("a", random_prompt(71), 20)
    prefill, decode = (worker_for(model, role) for role in ("prefill", "decode"))
    source, target = (Engine(worker.new_scheduler(), worker.runner.launch) for worker in (prefill, decode))
    sent, received = source.add(request, sends_kv=True), target.add(request, receiving=True)
    source.scheduler.hold(sent, Holder.SENDER)
    [first] = source.step() + source.step()
    assert target.step() is None
    assert prefill.kv_format_id == decode.kv_format_id != worker_for(model, speculative_tokens=0).kv_format_id
    decode.runner.cache.regions[0].memory[received.cache.pages] = prefill.runner.cache.regions[0].memory[
        sent.cache.pages
    ]
    decode.runner.cache.states[received.cache.slot] = prefill.runner.cache.states[sent.cache.slot]
    target.scheduler.receive(received, first.token_id)
    while target.step() is not None:
        pass
    assert_plain(model, received.tokens, proposals)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("drafts", "method"), [(0, "mtp"), (3, "mtp"), (3, "ngram")])
@pytest.mark.parametrize("logits_processing", [None, LogitsProcessing(presence_penalty=1.0)])
def test_a_step_leaves_the_cache_alone_after_its_last_all_reduce(
    checkpoint, monkeypatch, family, drafts, method, logits_processing
):
    """Rank 0 can't tell how far the others are past that point, and lets transfers read and write their memory."""
    sizes = {"max_total_tokens": 8 * PAGE, "max_num_seqs": 2, "mode": "colocated", "speculative_tokens": drafts}
    worker = worker_for(checkpoint(None, family, drafts=True), **sizes, speculative_method=method)
    memories = worker.runner.cache.regions[0].memory, worker.runner.cache.states
    at_all_reduce, changed, wait = [], [], PendingOutput.wait

    def all_reduce(_, x):
        at_all_reduce[:] = [memory.clone() for memory in memories]
        return x

    def checked_wait(pending):
        changed.append(not all(map(torch.equal, memories, at_all_reduce)))
        return wait(pending)

    monkeypatch.setattr(Group, "all_reduce", all_reduce)
    monkeypatch.setattr(PendingOutput, "wait", checked_wait)
    engine = Engine(worker.new_scheduler(), worker.runner.launch, processors=processors())
    monkeypatch.setattr(NgramIndex, "catch_up", lambda index, _: setattr(index, "match_tokens", 2))
    engine.generate(
        [Request(str(length), random_prompt(length), 12, logits_processing=logits_processing) for length in (3, 45)]
    )
    assert changed and not any(changed) and bool(engine.scheduler.drafted_tokens) == bool(drafts)


@pytest.mark.parametrize("family", ["glm4_moe", *map(full, MLA_FAMILIES)])
def test_a_seed_gives_the_same_samples_with_and_without_drafts(checkpoint, family):
    model, sampling = checkpoint(None, family, drafts=True), {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "seed": 4}
    engine = drafting_engine(model, 3)
    assert ids(generate(engine, PROMPTS, 20, **sampling)) == ids(generate(start(model.folder), PROMPTS, 20, **sampling))
    assert_some_accepted(engine)


@pytest.mark.parametrize(("top_k", "count", "max_chi_squared"), [(2, 500, 37.7), full(3, 3000, 124.8)])
def test_samples_have_the_models_distribution(checkpoint, top_k, count, max_chi_squared):
    """There are `top_k ** 4` outputs, and each request has its own seed. Chance passes the bound once in 1,000."""
    model, prompt = checkpoint(drafts=True), random_prompt(5)
    engine, chances = drafting_engine(model, 3, max_num_seqs=100), {(): 1.0}
    for _ in range(4):
        tops = {begun: model.logprobs(prompt, [*begun, 0])[-1].topk(top_k) for begun in chances}
        chances = {
            (*begun, token_id): chances[begun] * chance
            for begun, top in tops.items()
            for token_id, chance in zip(top.indices.tolist(), (top.values / 2).softmax(0).tolist(), strict=True)
        }
    requests = [Request(str(seed), prompt, 4, Sampling(2.0, top_k=top_k, seed=seed)) for seed in range(count)]
    seen = Counter(map(tuple, ids(engine.generate(requests).values())))
    chi_squared = sum((seen[output] - count * chance) ** 2 / (count * chance) for output, chance in chances.items())
    assert seen.keys() <= chances.keys() and chi_squared < max_chi_squared
    assert_some_accepted(engine)


@pytest.mark.parametrize("family", ["glm4_moe", "glm5_next"])
def test_preemption_and_the_longest_request_change_nothing(checkpoint, family):
    model = checkpoint(None, family, drafts=True, max_position_embeddings=96)
    engine, prompts = drafting_engine(model, 3, max_total_tokens=160), [random_prompt(20, seed) for seed in range(4)]
    assert_greedy(model, prompts, outputs := generate(engine, prompts, 76))
    assert engine.scheduler.preemptions and {len(tokens) for tokens in outputs} == {76}


def test_a_stop_token_ends_the_output_though_later_drafts_were_accepted(checkpoint):
    engine, prompt = drafting_engine(checkpoint(drafts=True), 3), random_prompt(9)
    [whole] = ids(generate(engine, [prompt], 20))
    requests = [Request(str(stop), prompt, 20, stop_token_ids=[stop]) for stop in set(whole)]
    for stop, tokens in engine.generate(requests).items():
        assert ids([tokens]) == [whole[: whole.index(int(stop)) + 1]] and tokens[-1].finish_reason == "stop"
    assert_some_accepted(engine)


LOGITS_PROCESSING = [
    LogitsProcessing(presence_penalty=1.5, frequency_penalty=0.5),
    LogitsProcessing(repetition_penalty=1.5, logit_bias={7: 3.0}),
    LogitsProcessing(logit_bias={EOS_IDS[0]: 100.0}, min_tokens=9),
    LogitsProcessing(grammar=GRAMMAR),
    LogitsProcessing(grammar='start: text "!"\ntext[suffix="ab"]: /(?s:.*)/', frequency_penalty=0.2),
    LogitsProcessing(grammar="start: /[^a-m]{13}/"),
    None,
]


@pytest.mark.parametrize(
    ("family", "stop_token_ids"),
    [("glm4_moe", []), ("glm5_next", EOS_IDS), full("glm4_moe", EOS_IDS), full("glm5_next", [])],
)
def test_requests_with_logits_processors_get_the_same_tokens_with_and_without_drafts(
    checkpoint, family, stop_token_ids
):
    model = checkpoint(None, family, drafts=True)
    requests = [
        Request(
            f"{index} {heat}",
            random_prompt(45, index),
            40,
            Sampling(heat, seed=index),
            stop_token_ids,
            logits_processing,
        )
        for index, logits_processing in enumerate(LOGITS_PROCESSING)
        for heat in (0.0, 1.0)
    ]
    engine = drafting_engine(model, 3, processors(), max_num_seqs=8)
    outputs = ids(engine.generate(requests).values())
    assert outputs == ids(start(model.folder, processors()).generate(requests).values()) and not engine.refused
    assert follows_grammar(outputs[6][:26])
    assert_some_accepted(engine)


def test_a_draft_that_breaks_an_object_schema_is_rejected(checkpoint, monkeypatch):
    [letter], propose = byte_tokenizer().encode("A").ids, MTPProposer.propose

    def propose_a(proposer, *arguments):
        return (torch.full_like(token_ids, letter) for token_ids in propose(proposer, *arguments))

    monkeypatch.setattr(MTPProposer, "propose", propose_a)
    monkeypatch.setattr("glm_ray.sampling.structured_output._SLOW_MASK_S", 60)
    schema = {"type": "object", "properties": {"x": {"const": "AA"}}, "required": ["x"], "additionalProperties": False}
    schema["x-guidance"] = {"whitespace_flexible": False}
    logits_processing = LogitsProcessing(grammar=f'start: "hm" %json {json.dumps(schema)}', logit_bias={letter: 100.0})
    engine = drafting_engine(checkpoint(drafts=True), 3, processors())
    [output] = ids(
        engine.generate(
            [Request("a", [1, 2], 40, stop_token_ids=EOS_IDS, logits_processing=logits_processing)]
        ).values()
    )
    assert byte_tokenizer().decode(output) == 'hm{"x":"AA"}'
    assert engine.scheduler.accepted_tokens == 2 and engine.scheduler.drafted_tokens > 24


@pytest.mark.parametrize("source", ['start: (text "!")+\ntext[suffix="ab"]: /[abc]*/', "start: /(ab|ac){3,9}/ | /a+c/"])
def test_masks_after_drafts_are_those_after_the_same_tokens_and_leave_no_trace(monkeypatch, source):
    monkeypatch.setattr("glm_ray.sampling.structured_output._SLOW_MASK_S", 60)
    choose, pieces, tried = random.Random(0), [*byte_tokenizer().encode("abc!").ids, EOS_IDS[0]], 0

    def allowed(owner, sequence, drafts):
        wait_until(lambda: owner.refresh() or not owner.is_waiting, "the first mask")
        masks = [
            np.unpackbits(adjustment.allowed.view(np.uint8), bitorder="little")
            for adjustment in owner.adjustments([sequence], [drafts], [0])
        ]
        return [np.flatnonzero(mask).tolist() for mask in masks]

    for _ in range(10):
        sequence, drafting, plain = (
            Sequence(Request("a", [1], 99, logits_processing=LogitsProcessing(grammar=source)), 99),
            processors(),
            processors(),
        )
        sequence.status = Status.DECODING
        for owner in (drafting, plain):
            owner.add(sequence, sequence.request.logits_processing)
        for _ in range(12):
            drafts = choose.choices(pieces, k=3)
            for mask, draft in zip(allowed(drafting, sequence, drafts), [*drafts, None], strict=True):
                assert [mask] == allowed(plain, sequence, [])
                is_accepted = draft in mask and choose.random() < 0.8
                sequence.tokens.append(draft if is_accepted else choose.choice(mask))
                tried += is_accepted
                if not is_accepted:
                    break
        assert not drafting.failures
    assert tried > 20


def test_prompt_log_probabilities_are_as_without_drafts(checkpoint):
    model, requests = (
        checkpoint(drafts=True),
        [Request(str(n), random_prompt(n), 6, prompt_logprobs=2) for n in (2, 41)],
    )
    found, expected = drafting_engine(model, 2).generate(requests), start(model.folder).generate(requests)
    for request in requests:
        assert_same_scores(request, found, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_that_are_padded_as_for_graphs_and_read_late_give_the_same(checkpoint, monkeypatch, family):
    replay_by_running_again(monkeypatch)
    monkeypatch.setattr(PendingOutput, "done", lambda _: False)
    model = checkpoint(None, family, drafts=True)
    worker = worker_for(model, max_num_seqs=7, mode="colocated")
    worker.runner.capture_decode_graphs()
    engine = Engine(worker.new_scheduler(), worker.runner.launch)
    assert_greedy(model, PROMPTS[:6], generate(engine, PROMPTS[:6], 13))
    assert_some_accepted(engine)


def test_useless_drafts_are_soon_given_up(checkpoint):
    model = checkpoint(drafts=True, draft_gain=0)
    engine = start(model.folder, speculative_tokens=3)
    assert_greedy(model, [[3]], generate(engine, [[3]], 200))
    assert 3 <= engine.scheduler.drafted_tokens < 40


def test_a_checkpoint_without_a_draft_layer_is_refused(checkpoint):
    with pytest.raises(DeploymentError, match=r"no MTP layer.*speculative_tokens: 0"):
        drafting_engine(checkpoint(num_nextn_predict_layers=0), 1)


def test_a_draft_layer_in_a_file_that_the_index_leaves_out_is_found(checkpoint, tmp_path):
    model = checkpoint(drafts=True)
    draft_tensors = {name: tensor for name, tensor in model.tensors.items() if ".layers.3." in name}
    Checkpoint.write(
        folder := tmp_path / "model",
        {name: model.tensors[name] for name in model.tensors.keys() - draft_tensors},
        model.config,
    )
    with pytest.raises(DeploymentError, match=r"no tensor model.layers.3.*speculative_tokens: 0"):
        start(folder, speculative_tokens=1)
    save_file(draft_tensors, folder / "mtp.safetensors")
    engine = start(folder, speculative_tokens=1, adaptive_speculation=False)
    assert_greedy(model, PROMPTS[:3], generate(engine, PROMPTS[:3], 20))
    assert_some_accepted(engine)


def test_the_preflights_drafts_read_no_selection_that_was_never_made(checkpoint, monkeypatch):
    """A GPU leaves any value in the selection of a token that attends to all, and would fault on it."""

    def select(selector, keys, metadata, *operands):
        selected = original(selector, keys, metadata, *operands)
        selected[metadata.positions[: len(selected)] < selected.shape[1]] = 2**30
        return selected

    original = Selector.select
    monkeypatch.setattr(Selector, "select", select)
    worker = worker_for(checkpoint(None, "glm_moe_dsa", drafts=True), max_num_seqs=4, max_total_tokens=64)
    steps = [step for _, step in preflight.all_steps(worker.runner.limits, "decode")]
    assert max(max(step.query_lens) for step in steps if step.drafts) > 2
    for step in steps:
        worker.runner.launch(step).wait()
