import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from glm_ray import LLM, DeploymentError, GenerationError, SamplingParams
from glm_ray.ipc.transport import SILENCE_TIMEOUT_S
from glm_ray.replica.executor import RankError
from tests.support.checkpoints import random_prompt
from tests.support.comparison import SMALL_SIZES
from tests.support.scripted import RESULT, write_scripted

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2)
QUESTION = [{"role": "user", "content": "Rain?"}]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


def start(folder, **args):
    return LLM(folder, **SMALL_SIZES | args)


@pytest.fixture(scope="module")
def llm(checkpoint):
    with start(checkpoint().folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with start(write_scripted(tmp_path_factory.mktemp("scripted") / "model")) as llm:
        yield llm


def test_it_takes_a_template_and_defaults_for_requests(checkpoint, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }}{{ suffix }}")
    overrides = {"temperature": 0, "presence_penalty": -2, "max_new_tokens": 5}
    defaults = {"default_chat_template_kwargs": {"suffix": " Say."}, "override_generation_config": overrides}
    with start(checkpoint().folder, chat_template=template, **defaults) as llm:
        [by_default] = llm.chat(QUESTION, SamplingParams(ignore_eos=True))
        params = [SamplingParams(temperature=0, presence_penalty=penalty, ignore_eos=True) for penalty in (-2, 0)]
        same, unpenalised = llm.generate(2 * [by_default.prompt_token_ids], params)
        assert llm._model.tokenizer.backend.decode(by_default.prompt_token_ids) == "Rain? Say."
    assert len(by_default.outputs[0].token_ids) == 5
    assert by_default.outputs[0].token_ids == same.outputs[0].token_ids != unpenalised.outputs[0].token_ids


def test_a_text_model_refuses_a_pillow_image(llm):
    with pytest.raises(ValueError, match=r"takes text only \(it serves a text model\)"):
        llm.chat([{"role": "user", "content": [{"image_pil": Image.new("RGB", (9, 9))}]}])


def assert_greedy(model, llm, prompts):
    results = llm.generate(prompts, GREEDY)
    assert [result.prompt_token_ids for result in results] == prompts
    for result in results:
        [output] = result.outputs
        logprobs = [entry[token_id].logprob for entry, token_id in zip(output.logprobs, output.token_ids, strict=True)]
        model.assert_greedy(result.prompt_token_ids, output.token_ids, logprobs)
        assert len(output.token_ids) == 6 and output.finish_reason == "length"
        assert output.cumulative_logprob == pytest.approx(sum(logprobs))


def test_results_are_transformers_and_come_in_the_prompts_order(checkpoint, llm):
    assert_greedy(checkpoint(), llm, [random_prompt(length) for length in (70, 1, 20)])


def test_every_form_of_a_prompt_gives_the_same_result(llm):
    [expected] = llm.generate("Hello", GREEDY)
    ids = expected.prompt_token_ids
    forms = [["Hello"], {"prompt": "Hello"}, ids, [ids], {"prompt_token_ids": ids}, np.array([ids]), iter(["Hello"])]
    for form in [*forms, np.array(ids), torch.tensor(ids), torch.tensor([ids])]:
        [result] = llm.generate(form, GREEDY)
        assert result.outputs[0].token_ids == expected.outputs[0].token_ids
    assert expected.prompt == "Hello" and llm.generate([]) == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("", "empty"),
        ([10**6], "outside the vocabulary"),
        ([1] * 10**5, "maximum context length"),
        (None, "should be a string"),
        (b"bytes", "should be a string"),
        (QUESTION, "use `chat`"),
        ({"prompt_token_ids": "abc"}, "is a string"),
        ({"text": "a"}, "has the keys text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_refused_before_any_runs_and_the_next_call_works(checkpoint, llm, bad, cause):
    good = random_prompt(40, seed=cause + repr(bad)[:9])
    with pytest.raises(ValueError, match=f"Prompt 1 is refused.*{cause}"):
        llm.generate([good, bad], GREEDY)
    assert llm.generate([good], GREEDY)[0].num_cached_tokens == 0


def test_numpys_numbers_mean_what_pythons_do(llm):
    plain = SamplingParams(seed=3, max_tokens=4, temperature=0.5, logit_bias={7: 2.0}, stop_token_ids=[9])
    from_numpy = SamplingParams(
        seed=np.int64(3),
        max_tokens=np.int64(4),
        temperature=np.float32(0.5),
        logit_bias={np.int64(7): np.float32(2)},
        stop_token_ids=np.array([9]),
    )
    first, second = llm.generate(["a", "a"], [plain, from_numpy])
    assert first.outputs[0].token_ids == second.outputs[0].token_ids


def test_a_stop_token_is_the_stop_reason(llm):
    [output] = llm.generate("a", SamplingParams(logit_bias={7: 100}, stop_token_ids=[5, 7]))[0].outputs
    assert (output.token_ids, output.finish_reason, output.stop_reason) == ([7], "stop", 7)


def test_bad_arguments_name_their_cause(checkpoint, llm):
    with pytest.raises(ValueError, match="temperature"):
        SamplingParams(temperature=-1)
    with pytest.raises(ValueError, match="2 prompts and 1 SamplingParams"):
        llm.generate(["a", "b"], [GREEDY])
    with pytest.raises(TypeError, match="should be a SamplingParams"):
        llm.generate("a", {"temperature": 0})
    for args, cause in [
        ({"max_model_length": 9}, "the nearest is max_model_len"),
        ({"mode": "disaggregated"}, "no prefill pool"),
        ({"api_key_file": "keys"}, "is for a server"),
    ]:
        with pytest.raises(DeploymentError, match=cause):
            start(checkpoint().folder, **args)


def test_choices_differ_repeat_with_their_seed_and_share_a_long_prompt(llm, monkeypatch):
    prompt, params = random_prompt(260), SamplingParams(n=3, seed=5, temperature=2, max_tokens=8, ignore_eos=True)
    sequences, add = [], llm.engine.add
    monkeypatch.setattr(llm.engine, "add", lambda request: sequences.append(add(request)))
    first, again = ([output.token_ids for output in llm.generate(prompt, params)[0].outputs] for _ in range(2))
    assert first == again and len(set(map(tuple, first))) == 3
    first, *others = [sequence.cached_tokens for sequence in sequences[:3]]
    assert first == 0 and min(others) >= 256 - 3 * 16  # the last few pages are not worth waiting for


def test_a_salt_keeps_cached_prefixes_apart(llm):
    def cached_tokens(salt):
        return llm.generate({"prompt_token_ids": random_prompt(65, 9), "cache_salt": salt})[0].num_cached_tokens

    assert [cached_tokens(salt) for salt in "aab"] == [0, 64, 0]


def test_prompt_logprobs_are_transformers(checkpoint, llm):
    prompt = random_prompt(12, 3)
    [result] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=1))
    expected = checkpoint().logprobs(prompt[:1], prompt[1:])
    assert result.prompt_logprobs[0] is None
    for entry, token_id, row in zip(result.prompt_logprobs[1:], prompt[1:], expected, strict=True):
        assert entry[token_id].logprob == pytest.approx(row[token_id].item(), abs=1e-3)
        assert entry[row.argmax().item()].rank == 1


def test_chat_parses_reasoning_calls_and_answers(scripted):
    tools = [{"type": "function", "function": WEATHER}]
    [calling] = scripted.chat(QUESTION, SamplingParams(temperature=0), tools=tools)[0].outputs
    [(name, arguments)] = calling.tool_calls
    assert (calling.reasoning, calling.text, calling.finish_reason) == ("Need data", "", "tool_calls")
    assert (name, json.loads(arguments)) == ("weather", {"city": "Paris"})

    knowing = [{"role": "user", "content": RESULT}]
    params = [SamplingParams(temperature=0), SamplingParams(temperature=0, stop="glass")]
    whole, stopped = (result.outputs[0] for result in scripted.chat([knowing, knowing], params))
    assert (whole.text, whole.finish_reason, whole.stop_reason) == ("Bring sunglasses", "stop", None)
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == ("Bring sun", "stop", "glass")


def test_max_tokens_is_16_for_generate_unless_it_is_lifted(checkpoint):
    with start(checkpoint().folder, max_model_len=40) as llm:
        params = [SamplingParams(ignore_eos=True), SamplingParams(ignore_eos=True, max_tokens=None)]
        assert [len(result.outputs[0].token_ids) for result in llm.generate([[1], [1]], params)] == [16, 39]
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_structured_output_holds_and_a_bad_grammar_is_refused(llm):
    [result] = llm.generate("a", SamplingParams(structured_outputs={"choice": ["yes", "no"]}))
    assert result.outputs[0].text in ("yes", "no")
    with pytest.raises(ValueError, match=r"Prompt 0 is refused.*structured_outputs"):
        llm.generate("a", SamplingParams(structured_outputs={"regex": "(a"}))


def test_a_grammar_that_fails_midway_raises_and_the_other_results_are_kept(llm, monkeypatch):
    from llguidance import LLMatcher

    consume = LLMatcher.consume_tokens
    monkeypatch.setattr(LLMatcher, "consume_tokens", lambda matcher, tokens: consume(matcher, [0] * len(tokens)))
    with pytest.raises(GenerationError, match=r"1 of 2 prompts failed.*Prompt 1: The grammar") as raised:
        llm.generate(["a", "b"], [GREEDY, SamplingParams(structured_outputs={"regex": "x{9}"})])
    assert len(raised.value.outputs[0].outputs[0].token_ids) == 6 and raised.value.outputs[1] is None


def test_ctrl_c_ends_the_call_and_spares_the_engine(checkpoint, llm, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    step = llm.engine.step

    def interrupted_step():
        monkeypatch.undo()
        os.kill(os.getpid(), signal.SIGINT)
        return step()

    monkeypatch.setattr(llm.engine, "step", interrupted_step)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 3, SamplingParams(max_tokens=400, ignore_eos=True))
    assert_greedy(checkpoint(), llm, [random_prompt(9)])
    assert not llm.engine.scheduler.live


def test_the_progress_bar_counts_on_stderr_and_can_be_turned_off(llm, capsys):
    llm.generate(["a", "b"], GREEDY)
    shown = capsys.readouterr()
    assert "2/2" in shown.err and not shown.out
    llm.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert not capsys.readouterr().err.strip()


def test_two_ranks_with_drafts_agree_with_transformers_and_a_dead_one_raises(checkpoint):
    model, others = checkpoint(drafts=True), set(psutil.Process().children())
    with start(model.folder, tensor_parallel_size=2, speculative_tokens=2) as llm:
        ranks = set(psutil.Process().children()) - others
        assert len(ranks) == 2
        assert_greedy(model, llm, [random_prompt(length) for length in (5, 70)])
        [whole] = llm.generate("a", SamplingParams(structured_outputs={"regex": "abcdef"}, stop="cd"))
        assert whole.outputs[0].text == "ab"
        max(ranks, key=lambda process: process.pid).kill()
        with pytest.raises(RankError, match="rank 1"):
            llm.generate("a", GREEDY)
    assert not any(process.is_running() for process in ranks)


@pytest.mark.full
def test_two_stages_agree_with_transformers_and_a_frozen_one_raises(checkpoint):
    model, others = checkpoint(), set(psutil.Process().children())
    with start(model.folder, pipeline_parallel_size=2) as llm:
        ranks = set(psutil.Process().children()) - others
        assert len(ranks) == 2
        assert_greedy(model, llm, [random_prompt(length) for length in (5, 70)])
        max(ranks, key=lambda process: process.pid).suspend()
        with pytest.raises(RankError, match=r"Rank 1, of stage 0 on 127\.0\.0\.1, no longer answers"):
            llm.generate("a", GREEDY)
    assert not any(process.is_running() for process in ranks)


@pytest.mark.parametrize("pause_s", [0, pytest.param(SILENCE_TIMEOUT_S + 4, marks=pytest.mark.full)])
def test_a_script_may_fork_and_be_paused_and_needs_no_main_guard_no_close_and_no_ray(checkpoint, tmp_path, pause_s):
    (tmp_path / "job.py").write_text(f"""
import os, sys, psutil
from glm_ray import LLM
llm = LLM({str(checkpoint().folder)!r}, tensor_parallel_size=2, device="cpu")
pids = [child.pid for child in psutil.Process().children()]
llm.generate("a")
if not (fork := os.fork()):
    sys.exit()
os.waitpid(fork, 0)
os.system(f"kill -STOP {{os.getpid()}}; sleep {pause_s}; kill -CONT {{os.getpid()}}")
print(llm.generate("a")[0].outputs[0].finish_reason, "ray" in sys.modules, *pids)
""")
    ended = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    finish_reason, has_ray, *pids = ended.stdout.split()
    assert (has_ray, len(pids)) == ("False", 2) and finish_reason in ("stop", "length")
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
