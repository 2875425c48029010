"""The runner on a real GPU, with its CUDA graphs."""

import random

import pytest
import torch
from msgspec.structs import replace

from glm_ray.api.chat.thinking import thinking_budget
from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings
from glm_ray.ipc.requests import LogitsProcessing, Request, Sampling
from glm_ray.kernels.interface import FP8
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.launch import LAUNCHERS, on_compilation
from glm_ray.replica.local import local_worker
from glm_ray.worker.cuda_graphs import Graphs, StagedGraphs
from glm_ray.worker.pending_output import PendingOutput
from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.engines import generate, gpu_config, low_precision_error, reference_error, start
from tests.support.families import EOS_IDS, FAMILIES, MLA_FAMILIES, YARN
from tests.support.logits_processing import GRAMMAR, follows_grammar, processors, scores_of
from tests.support.paths import force

pytestmark = pytest.mark.gpu
ALWAYS_DRAFTING = {"adaptive_speculation": False}
ON_GPU = {
    "device": "cuda",
    "dtype": "bfloat16",
    "tensor_parallel_size": 1,
    "page_size": "auto",
    "max_prefill_tokens": 512,
    "max_num_seqs": 48,
    "max_total_tokens": 65536,
    "shards_per_gpu": 8,
    "host_cache_gib": 0,
}


@pytest.mark.parametrize(
    ("family", "quantisation", "kv"),
    [
        ("glm4_moe", "channel", "auto"),
        *((family, form, kv) for family in FAMILIES for form, kv in ((None, "auto"), (None, "fp8"), ("block", "auto"))),
    ],
)
def test_graphs_are_as_close_to_the_oracle_as_the_reference(checkpoint, family, quantisation, kv, monkeypatch):
    model = checkpoint(quantisation, **gpu_config(family))
    engine = start(model.folder, **ON_GPU, kv_cache_dtype=kv)
    replayed = []

    def recorded(replay):
        return lambda graphs, *sizes: replayed.append(graphs) or replay(graphs, *sizes)

    for kind in (Graphs, StagedGraphs):
        monkeypatch.setattr(kind, "replay", recorded(kind.replay))
    cold, warm = low_precision_error(model, engine), low_precision_error(model, engine)
    reference = reference_error(model, kv_cache_dtype=kv)
    print(f"{family}, {quantisation}, KV {kv}: mean error {cold:.4f} cold, {warm:.4f} cached; on CPU {reference:.4f}")
    assert max(cold, warm) <= 1.3 * reference
    assert len(replayed) >= 30 and len(set(replayed)) == 2  # of decode steps and of chunks


def test_an_fp8_model_on_the_path_of_a_gpu_without_fp8(checkpoint, monkeypatch):
    """The reference takes that path too, so its error has none of FP8's rounding in it."""
    model = checkpoint("block", **gpu_config("glm_moe_dsa"))
    force(monkeypatch, ARCHITECTURES[80])
    error, reference = low_precision_error(model, start(model.folder, **ON_GPU)), reference_error(model)
    print(f"mean error {error:.4f}; the reference's {reference:.4f}")
    assert error <= 1.3 * reference
    kinds = {kind for launcher in LAUNCHERS for key in launcher.variants for kind in key[3:] if kind}
    assert (torch.bfloat16, 0) in kinds and all(dtype != FP8 for dtype, _ in kinds)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_turn_from_the_host_has_the_bits_of_one_from_the_gpu(checkpoint, family):
    """Each history ends with a reply that passes an edge between pages, in the graphs of speculative steps."""
    model = checkpoint(None, drafts=True, **gpu_config(family))
    sizes = {"max_total_tokens": 1536, "max_num_seqs": 2, "max_state_checkpoints": 4, "host_cache_gib": 0.5}
    engine = start(model.folder, **ON_GPU | sizes, **ALWAYS_DRAFTING, speculative_tokens=2)
    wait_until(lambda: engine.step() or engine.scheduler.kv_cache.host.pool.capacity, "the pinning")
    turns, from_gpu = [], []
    for seed in range(6):
        prompt = random_prompt(600 + seed, seed)
        turns.append([*prompt, *(token.token_id for token in generate(engine, [prompt], 50)[0]), 1, 2])
        from_gpu += generate(engine, turns[-1:], 8, top_logprobs=5)
    assert engine.scheduler.kv_cache.host_hit_pages == 0
    from_host = [generate(engine, [turn], 8, top_logprobs=5)[0] for turn in turns]
    assert [tokens[0].cached_tokens for tokens in from_gpu + from_host] == [640] * 12
    assert [tokens[0].host_cached_tokens for tokens in from_gpu + from_host] == [0] * 6 + [640] * 6
    assert [[replace(token, host_cached_tokens=0) for token in tokens] for tokens in from_host] == from_gpu
    assert engine.scheduler.kv_cache.host_hit_pages == 6 * 10


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa"])
def test_yarn_is_as_close_to_the_oracle_as_the_reference(checkpoint, family):
    model = checkpoint(None, **gpu_config(family), rope_parameters=YARN | {"original_max_position_embeddings": 512})
    error, reference = low_precision_error(model, start(model.folder, **ON_GPU)), reference_error(model)
    print(f"{family}: mean error {error:.4f}; the reference's {reference:.4f}")
    assert error <= 1.3 * reference


def test_a_chunk_gives_the_same_bits_in_a_padded_graph_as_without_one(checkpoint, monkeypatch):
    engine = start(checkpoint("channel", **gpu_config()).folder, **ON_GPU, prefix_cache=False)
    prompts = [random_prompt(length) for length in (1, 150, 340)]  # 491 tokens take the same tiles as 512
    graphed = generate(engine, prompts, 1, top_logprobs=5)
    monkeypatch.setattr(Graphs, "size_for", lambda *_: None)
    assert generate(engine, prompts, 1, top_logprobs=5) == graphed


@pytest.mark.parametrize("family", MLA_FAMILIES)
def test_graphs_carry_every_cache_bit_for_bit(checkpoint, monkeypatch, family):
    """Two chunks of 256 tokens and then steps of two, so that no graph is padded and every kernel is the same."""
    settings = ON_GPU | {"max_prefill_tokens": 256, "prefix_cache": False}
    engine = start(checkpoint("block", **gpu_config(family)).folder, **settings)
    prompts = [random_prompt(length) for length in (301, 211)]
    graphed = generate(engine, prompts, 12, top_logprobs=5)
    for kind in (Graphs, StagedGraphs):
        monkeypatch.setattr(kind, "size_for", lambda *_: None)
    assert generate(engine, prompts, 12, top_logprobs=5) == graphed


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_in_graphs_are_as_close_to_the_oracle_as_the_reference_and_as_often_right(checkpoint, family):
    model, drafting = (
        checkpoint("block", drafts=True, **gpu_config(family)),
        {"speculative_tokens": 3} | ALWAYS_DRAFTING,
    )
    gpu, reference = start(model.folder, **ON_GPU | drafting), start(model.folder, dtype="bfloat16", **drafting)
    errors = [low_precision_error(model, engine) for engine in (gpu, reference)]
    rates = [engine.scheduler.accepted_tokens / engine.scheduler.drafted_tokens for engine in (gpu, reference)]
    print(f"{family}: mean errors {errors}, acceptance {rates}")
    assert errors[0] <= 1.3 * errors[1] and rates[0] > 0.6 * rates[1] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_give_the_same_bits_in_graphs_as_without(checkpoint, monkeypatch, family):
    """With two streams, so that no graph is padded."""
    settings = ON_GPU | ALWAYS_DRAFTING | {"speculative_tokens": 3, "prefix_cache": False, "max_model_len": 320}
    engine = start(checkpoint("block", drafts=True, **gpu_config(family)).folder, processors(), **settings)
    processings = [None, LogitsProcessing(frequency_penalty=0.5)]
    requests = [Request(str(n), random_prompt(256, n), 40, Sampling(n, seed=n), [], processings[n]) for n in range(2)]
    monkeypatch.setattr(PendingOutput, "done", lambda _: False)  # so that both runs plan alike
    graphed, accepted = engine.generate(requests), engine.scheduler.accepted_tokens
    monkeypatch.setattr(StagedGraphs, "size_for", lambda *_: None)
    assert engine.generate(requests) == graphed and engine.scheduler.accepted_tokens == 2 * accepted > 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", ["ngram", "auto"])
def test_copied_drafts_beside_prompts_are_as_close_to_the_oracle_as_no_drafts(checkpoint, family, method):
    """Prompts start beside streams that draft, in graphs and in steps that are too large for one."""
    model, sizes = (
        checkpoint("block", drafts=True, **gpu_config(family)),
        ON_GPU | {"max_num_seqs": 4, "max_prefill_tokens": 96},
    )
    prompts = [random_prompt(length, seed) for seed in range(2) for length in (1, 63, 2, 200, 65, 700)]
    plain = start(model.folder, **sizes)
    outputs = generate(plain, prompts, 24)
    prompts = [
        [*prompt, *(token.token_id for token in tokens), *prompt[-9:]]
        for prompt, tokens in zip(prompts, outputs, strict=True)
    ]
    engine, steps = start(model.folder, **sizes | ALWAYS_DRAFTING, speculative_method=method), []
    engine._launch = lambda step, launch=engine._launch: steps.append(step) or launch(step)
    errors = [low_precision_error(model, each, prompts) for each in (engine, plain)]
    print(f"{family}: mean errors {errors}, and {engine.scheduler.accepted_tokens} drafts accepted")
    assert errors[0] <= 1.3 * errors[1] and engine.scheduler.accepted_tokens > 10
    assert any(step.drafts and any(step.drafts.copied) and len(step.token_ids) > 1 for step in steps)


@pytest.mark.parametrize(
    ("family", "chunk", "drafts"),
    [(family, 4096, drafts) for family in FAMILIES for drafts in (0, 3)]
    + [(family, 100, 0) for family in MLA_FAMILIES],
)
def test_nothing_compiles_or_waits_for_the_gpu_after_start(checkpoint, monkeypatch, family, chunk, drafts):
    import triton

    settings = ON_GPU | ALWAYS_DRAFTING | {"max_prefill_tokens": chunk, "speculative_tokens": drafts}
    engine = start(checkpoint("block", drafts=drafts > 0, **gpu_config(family)).folder, processors(), **settings)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", None)  # to have it restored
    on_compilation(compiled.append)
    # One that was compiled ahead and never launched would take its memory only now.
    monkeypatch.setattr(triton.knobs.runtime, "kernel_load_start_hook", lambda *kernel: compiled.append(kernel[2]))
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")  # any build is then an error

    def without_waiting(function):
        def call(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    engine._launch = without_waiting(engine._launch)
    monkeypatch.setattr(PendingOutput, "resample", without_waiting(PendingOutput.resample))
    choose = random.Random(0)
    for batch in (1, 1, 1, 2, 3, 7, 17, 60):
        requests = [
            Request(
                str(index),
                random_prompt(choose.choice([1, 3, 16, 17, 99, 300, 1500]), choose.random()),
                choose.randint(1, 9),
                Sampling(choose.choice([0, 0.8]), 0.9, choose.choice([0, 7]), top_logprobs=choose.choice([0, 3])),
                logits_processing=choose.choice(
                    [None, None, LogitsProcessing(1, 1, 1.1), LogitsProcessing(grammar=GRAMMAR)]
                ),
                prompt_logprobs=choose.choice([None, None, 0, 5]),
            )
            for index in range(batch)
        ]
        assert [len(tokens) for tokens in engine.generate(requests).values()] == [
            request.max_tokens for request in requests
        ]
    assert compiled == []


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seeded_batch_repeats_bit_for_bit(checkpoint, family):
    engine = start(checkpoint("block", **gpu_config(family)).folder, **ON_GPU, prefix_cache=False)
    prompts = [random_prompt(length) for length in (5, 100, 900)]
    first, second = (generate(engine, prompts, 70, temperature=1, top_p=0.9, seed=3) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_prefill_has_no_decode_graphs_or_buffers(checkpoint, role):
    worker = local_worker(Settings.parse({"model": str(checkpoint("channel", **gpu_config()).folder)} | ON_GPU), role)
    runner = worker.runner
    has = [runner.decode_graphs.size_for(1), runner._graph_logits.numel()]
    assert list(map(bool, has)) == [role == "decode"] * 2
    assert bool(runner.chunk_graphs.size_for(1)) == (role == "prefill")


@pytest.mark.parametrize("family", ["glm4_moe", "glm5_next"])
def test_logits_processors_and_scoring_work_beside_graphs(checkpoint, family):
    model = checkpoint("block", **gpu_config(family))
    engine, prompt = start(model.folder, processors(), **ON_GPU | {"max_num_seqs": 96}), random_prompt(700)
    processings = [
        None,
        LogitsProcessing(grammar=GRAMMAR),
        LogitsProcessing(frequency_penalty=2, logit_bias={5: 100.0, 6: 99.0}),
    ]
    processings += [
        LogitsProcessing(repetition_penalty=100),
        LogitsProcessing(logit_bias={EOS_IDS[0]: 100.0}, min_tokens=7),
    ]
    requests = [
        Request(str(index), [index], 30, Sampling(index // 5 % 2, seed=index), EOS_IDS, processings[index % 5])
        for index in range(90)
    ]
    outputs = engine.generate([*requests, Request("scored", prompt, 1, prompt_logprobs=2)])
    made = [[token.token_id for token in outputs[request.id]] for request in requests]
    assert all(map(follows_grammar, made[1::5])) and all(set(output) == {5, 6} for output in made[2::5])
    assert all(len(set(output)) == len(output) for output in made[3::10])
    assert all(output[7:] == EOS_IDS[:1] for output in made[4::5])
    expected = model.logprobs(prompt[:1], prompt[1:])[range(699), prompt[1:]].numpy()
    error = abs(scores_of(outputs["scored"][0], prompt)[:, 0, 1] - expected).mean()
    print(f"{family}: mean error of prompt log-probabilities {error:.4f}")
    assert error < 0.5 * abs(expected - expected.mean()).mean()


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_thinking_budget_is_kept_beside_graphs(checkpoint, drafts):
    folder = checkpoint("block", drafts=True, **gpu_config()).folder
    model = ServedModel.read(Settings(model="tiny"), folder)
    engine = start(folder, processors(), **ON_GPU | ALWAYS_DRAFTING, speculative_tokens=drafts)
    letters = dict.fromkeys(model.tokenizer.encode("abcdefgh", False), 50.0)
    closing, budgets = model.tokenizer.encode("</think>", False), (0, 1, 7, 18)
    requests = []
    for tokens in budgets:
        logits_processing = LogitsProcessing(
            logit_bias=letters, thinking_budget=thinking_budget(model, "thinking", tokens)
        )
        requests.append(
            Request(str(tokens), random_prompt(20, tokens), 40, Sampling(1.0), logits_processing=logits_processing)
        )
    outputs = engine.generate(requests)
    for tokens in budgets:
        output = [token.token_id for token in outputs[str(tokens)]]
        assert output[tokens : tokens + len(closing)] == closing
        assert {*output[:tokens], *output[tokens + len(closing) :]} <= letters.keys()
