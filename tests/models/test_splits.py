"""Each family against transformers, with its ranks as threads, so that many shapes and splits are cheap to try."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels import reference
from glm_ray.models import glm5_next, glm_moe_dsa
from glm_ray.models.layers.attention import context_parallel, dense_mla, selector
from glm_ray.models.layers.attention.context_parallel import ContextParallel
from glm_ray.worker.worker import Worker
from tests.support.checkpoints import random_prompt
from tests.support.families import MLA_FAMILIES, REAL_HEADS, full_unless
from tests.support.thread_groups import thread_groups


def run_steps(folder, ranks, steps, **settings):
    """Every log-probability that each step gives each of its sequences."""
    settings = Settings(model="m", tensor_parallel_size=ranks, device="cpu", dtype="float32", **settings)
    groups, context_groups = thread_groups(ranks, ranks), thread_groups(ranks, settings.context_parallel_size or 1)

    def run(rank):
        worker = Worker(settings, read_config(folder), "decode", rank, torch.device("cpu"), lambda _: None)
        worker.context = replace(worker.context, group=groups[rank], context_group=context_groups[rank])
        worker.load(folder)
        worker.allocate(Limits(16, 12, 128, 128, 3))
        return [top for step in steps for top in worker.runner.launch(step).wait().top_logprobs]

    with ThreadPoolExecutor(ranks) as pool:
        tops, *_ = pool.map(run, range(ranks))
    return torch.tensor([[logprob for _, logprob in sorted(top)] for top in tops])


def next_logprobs(folder, ranks, prompt, **settings):
    step = SchedulerOutput([], [(0, 0, [2, 0, 1])], [0], [len(prompt)], [len(prompt)], 0, prompt, 1000, [(0, None)])
    return run_steps(folder, ranks, [step], **settings)[0]


AIR_WIDTHS = {"moe_intermediate_size": 1408, "intermediate_size": 10944, "n_routed_experts": 4, "use_qk_norm": False}
CASES = {
    "bf16": (None, {}),
    "channel": ("channel", {}),
    "block": ("block", {}),
    "air": ("channel", AIR_WIDTHS),
    "air_in_blocks": ("block", AIR_WIDTHS),
    "blocks_cut_in_half": ("block", {"moe_intermediate_size": 1536, "n_routed_experts": 4}),
    "partly_quantised": ("block", {"unquantised": ("k_proj", "shared_experts", "layers.2.mlp.experts.5.")}),
    "uneven_heads": ("block", {"num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": False}),
    "groups": (None, {"n_group": 4, "topk_group": 2, "norm_topk_prob": False, "n_shared_experts": 2}),
    "tied": (None, {"tie_word_embeddings": True, "partial_rotary_factor": 1.0}),
    **{f"{family}_{form}": (form, {"family": family}) for family in MLA_FAMILIES for form in (None, "block")},
    "glm4_moe_lite_channel": ("channel", {"family": "glm4_moe_lite"}),
    "heads_of_three_and_a_half_blocks": ("block", {"family": "glm_moe_dsa"} | REAL_HEADS["glm_moe_dsa"]),
}

BLOCK_CASES = ["block", *(f"{family}_block" for family in MLA_FAMILIES)]
# Each case runs at the split that is hardest for it, and `make test-full` has the others.
QUICK_SPLITS = dict.fromkeys(CASES, 4) | {"bf16": 8, "block": 8, "blocks_cut_in_half": 8, "glm4_moe_lite_block": 8}
QUICK_SPLITS |= {
    "groups": 2,
    "tied": 2,
    "air": None,
    "glm4_moe_lite_None": 2,
    "glm_moe_dsa_None": 2,
    "glm5_next_None": 8,
}
QUICK_DIVISIONS = [("glm4_moe_lite", 4, 2, "auto"), ("glm_moe_dsa", 4, 4, "fp8"), ("glm5_next", 8, 8, "auto")]


@pytest.mark.parametrize(
    ("case", "ranks"),
    [full_unless(QUICK_SPLITS[case] == ranks, case, ranks) for case in CASES for ranks in (1, 2, 4, 8)],
)
def test_every_split_equals_transformers(checkpoint, case, ranks):
    quantisation, config = CASES[case]
    model, prompt = checkpoint(quantisation, **config), [*random_prompt(36), 300]
    expected = model.logprobs(prompt, [0])[0]
    torch.testing.assert_close(next_logprobs(model.folder, ranks, prompt), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "ranks", "dividing", "kv_cache_dtype"),
    [
        full_unless((family, *shape) in QUICK_DIVISIONS, family, *shape)
        for family in MLA_FAMILIES
        for shape in ((2, 2, "auto"), (4, 2, "auto"), (4, 4, "fp8"), (8, 8, "auto"))
    ],
)
def test_a_divided_cache_gives_the_undivided_result_in_pieces_of_any_size(
    checkpoint, monkeypatch, family, ranks, dividing, kv_cache_dtype
):
    """The second step has a first token, a short chunk, and a long one that shares its first page."""
    monkeypatch.setattr(context_parallel, "_MAX_UNPLANNED_TOKENS", 8)
    monkeypatch.setattr(context_parallel, "_EXCHANGED_TOKENS", 4)
    monkeypatch.setattr(dense_mla, "MIN_EXPANDED_QUERY_TOKENS", 20)
    monkeypatch.setattr(dense_mla, "CONTEXT_PIECE_TOKENS", 40)
    for module in (glm_moe_dsa, glm5_next):
        monkeypatch.setattr(module, "GATHERED_TOKENS", 32)
    ways = {name: Mock(wraps=getattr(ContextParallel, name)) for name in ("_by_position", "_by_token")}
    for name, way in ways.items():
        monkeypatch.setattr(ContextParallel, name, lambda *arguments, way=way: way(*arguments))
    pages, zeroed = [(0, 0, [7, 2, 9, 0]), (1, 0, [7, 5, 1, 11, 3]), (2, 0, [4])], [(slot, None) for slot in range(3)]
    steps = [
        SchedulerOutput([], pages, [0], [45], [45], 0, random_prompt(45), 1000, zeroed),
        SchedulerOutput([], [], [2, 0, 1], [1, 6, 59], [1, 51, 75], 0, random_prompt(66), 1000),
        SchedulerOutput([], [], [0, 1, 2], [1, 1, 1], [52, 76, 2], 0, random_prompt(3), 1000),
    ]
    folder, settings = checkpoint(None, family).folder, {"kv_cache_dtype": kv_cache_dtype}
    expected = run_steps(folder, ranks, steps, **settings)
    actual = run_steps(folder, ranks, steps, context_parallel_size=dividing, **settings)
    # A latent that lies between two FP8 values may round either way.
    torch.testing.assert_close(actual, expected, atol=1e-4 if kv_cache_dtype == "auto" else 0.05, rtol=0)
    assert ways["_by_position"].called and ways["_by_token"].called == (family != "glm4_moe_lite")


@pytest.mark.parametrize("scratch_scores", [2**26, 0])
def test_ranks_divide_the_indexers_tokens(checkpoint, monkeypatch, scratch_scores):
    model, prompt, scored = checkpoint(family="glm_moe_dsa", max_position_embeddings=80), random_prompt(47), []
    index_scores = reference.index_scores
    monkeypatch.setattr(selector, "SCRATCH_SCORES", scratch_scores)  # the least holds two tokens
    monkeypatch.setattr(reference, "index_scores", lambda *args: (scored.append(len(args[6])), index_scores(*args)))
    expected, totals = model.logprobs(prompt, [0])[0], []
    for ranks in (1, 4):
        scored.clear()
        torch.testing.assert_close(next_logprobs(model.folder, ranks, prompt), expected, atol=1e-3, rtol=0)
        totals.append(sum(scored))
    assert totals[1] * 31 == totals[0] * (28 + 4 * 3) > 0  # of 31 tokens that select, 3 are left over for every rank


@pytest.mark.parametrize(
    "case",
    [full_unless(case in ("channel", "glm5_next_block"), case) for case in ("bf16", "channel", *BLOCK_CASES)],
)
def test_dummy_weights_are_alike_at_any_split(checkpoint, case):
    folder, prompt = checkpoint(CASES[case][0], **CASES[case][1]).folder, random_prompt(20)
    whole, split = (next_logprobs(folder, ranks, prompt, load_format="dummy") for ranks in (1, 4))
    torch.testing.assert_close(split, whole, atol=1e-4, rtol=0)
    assert whole.std() > 0.1
