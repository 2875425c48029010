"""Each family against transformers, with its ranks as threads, so that many shapes and splits are cheap to try."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels import reference
from glm_ray.models.layers.attention import selector
from glm_ray.worker.worker import Worker
from tests.support.checkpoints import random_prompt
from tests.support.engines import assert_greedy, generate, start
from tests.support.families import MLA_FAMILIES, REAL_HEADS, full_unless


class ThreadGroup(Group):
    def __init__(self, rank, size, barrier, board):
        super().__init__(rank, size, joined=size > 1)
        self._barrier, self._board = barrier, board

    def _exchange(self, x):
        self._board[self.rank] = x
        self._barrier.wait()
        parts = list(self._board)
        self._barrier.wait()
        return parts

    def all_reduce(self, x):
        return sum(self._exchange(x))

    def gather_columns(self, x, out):
        out.copy_(torch.cat(self._exchange(x), 1))

    def gather_rows(self, x):
        x.copy_(torch.cat(self._exchange(x.chunk(self.size)[self.rank].clone())))

    def broadcast(self, x):
        return x.copy_(self._exchange(x.clone())[0])


def next_logprobs(folder, ranks, prompt, **settings):
    settings = Settings(model="m", tensor_parallel_size=ranks, device="cpu", dtype="float32", **settings)
    barrier, board = threading.Barrier(ranks, timeout=60), [None] * ranks

    def run(rank):
        worker = Worker(settings, read_config(folder), "decode", rank, torch.device("cpu"), lambda _: None)
        worker.group = ThreadGroup(rank, ranks, barrier, board)
        worker.load(folder)
        worker.allocate(Limits(16, 4, 64, 64, 1))
        step = SchedulerOutput([], [(0, 0, [2, 0, 1])], [0], [len(prompt)], [len(prompt)], 0, prompt, 1000, [(0, None)])
        return worker.runner.launch(step).wait().top_logprobs[0]

    with ThreadPoolExecutor(ranks) as pool:
        top, *_ = pool.map(run, range(ranks))
    return torch.tensor([logprob for _, logprob in sorted(top)])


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


@pytest.mark.parametrize(
    ("case", "ranks"),
    [full_unless(QUICK_SPLITS[case] == ranks, case, ranks) for case in CASES for ranks in (1, 2, 4, 8)],
)
def test_every_split_equals_transformers(checkpoint, case, ranks):
    quantisation, config = CASES[case]
    model, prompt = checkpoint(quantisation, **config), [*random_prompt(36), 300]
    expected = model.logprobs(prompt, [0])[0]
    torch.testing.assert_close(next_logprobs(model.folder, ranks, prompt), expected, atol=1e-3, rtol=0)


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


@pytest.mark.parametrize(("family", "fused", "alone"), [("glm4_moe", 6, 0), ("glm5_next", 0, 8)])
def test_the_custom_all_reduce_takes_every_sublayers_output(checkpoint, monkeypatch, family, fused, alone):
    """With a plain residual it shares the norm's kernel. There is one rank, so a partial sum is the whole sum."""
    model, prompt = checkpoint(None, family), random_prompt(9)
    engine = start(model.folder)
    with_norm = Mock(side_effect=lambda *operands: reference.add_rms_norm(*operands[:-1]))
    one_shot = Mock(side_effect=lambda partial, buffers: partial)
    monkeypatch.setattr(reference, "all_reduce_add_rms_norm", with_norm)
    monkeypatch.setattr(reference, "one_shot_all_reduce", one_shot)
    monkeypatch.setattr(Group, "all_reduce_buffers_for", lambda group, partial: "buffers")
    assert_greedy(model, [prompt], generate(engine, [prompt], 1))
    assert (with_norm.call_count, one_shot.call_count) == (fused, alone)
