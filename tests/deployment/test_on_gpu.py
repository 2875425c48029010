"""Several ranks on one GPU, each in a child process. tests/serving/test_accuracy.py has them under Ray."""

import gc
import random

import pytest
import torch

from benchmarks.slices import write_config
from tests.support.checkpoints import random_prompt
from tests.support.comparison import mean_error
from tests.support.deployment import Deployment
from tests.support.engines import (
    GPU_OUTPUT_TOKENS,
    GPU_PROMPTS,
    gpu_config,
    low_precision_error,
    reference_error,
    start,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def free_gpu_memory():
    """The ranks plan for nearly all of it, and earlier tests of this process have left some in torch's cache."""
    gc.collect()
    torch.cuda.empty_cache()


def http_error(server, model, prompts):
    replies = server.complete_together(prompts, GPU_OUTPUT_TOKENS, logprobs=10, return_tokens_as_token_ids=True)
    runs = []
    for prompt, reply in zip(prompts, replies, strict=True):
        choice = reply["choices"][0]
        tops = [
            [(int(token.removeprefix("token_id:")), logprob) for token, logprob in top.items()][:10]
            for top in choice["logprobs"]["top_logprobs"]
        ]
        runs.append((prompt, choice["token_ids"], tops))
    return mean_error(model, runs)


@pytest.mark.parametrize(("family", "quantisation"), [("glm4_moe", "channel"), ("glm5_next", None)])
def test_tp4_and_the_transfer_with_eight_shards_on_one_gpu(checkpoint, tmp_path, family, quantisation):
    model = checkpoint(quantisation, **gpu_config(family))
    args = {"model": str(model.folder), "device": "cuda", "shards_per_gpu": 8, "max_prefill_tokens": 256}
    with Deployment(tmp_path, args | {"max_num_seqs": 24, "max_total_tokens": 32768}) as server:
        cold = http_error(server, model, GPU_PROMPTS)
        assert server.replicas("decode")[0]["kv_tokens_received"] == sum(map(len, GPU_PROMPTS))
        warm, reference = http_error(server, model, GPU_PROMPTS), reference_error(model)
        print(f"{family} at TP4: mean error {cold:.4f} cold, {warm:.4f} cached; the reference's {reference:.4f}")
        assert max(cold, warm) <= 1.3 * reference
        shaped = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a" * 20, "b" * 20]}}}
        [choice] = server.complete([1] * 300, 30, ignore_eos=False, response_format=shaped, prompt_logprobs=1)[
            "choices"
        ]
        assert choice["text"] in (f'"{"a" * 20}"', f'"{"b" * 20}"') and len(choice["prompt_logprobs"]) == 300
        server.wait_idle()


@pytest.mark.parametrize(("method", "peers"), [("mtp", False), ("mtp", True), ("ngram", False)])
@pytest.mark.parametrize("family", ["glm4_moe", "glm5_next"])
def test_drafts_with_two_ranks_on_one_gpu(checkpoint, tmp_path, family, method, peers):
    model = checkpoint(None, drafts=True, **gpu_config(family))
    args = {"model": str(model.folder), "device": "cuda", "shards_per_gpu": 8, "tensor_parallel_size": 2}
    args |= {"speculative_method": method, "adaptive_speculation": False, "max_prefill_tokens": 256}
    args |= {"max_num_seqs": 24, "max_total_tokens": 32768, "peer_all_reduce": peers}
    with Deployment(tmp_path, args) as server:
        assert [replica["peer_all_reduce"] for replica in server.replicas()] == [peers, peers], server.log
        assert http_error(server, model, GPU_PROMPTS) <= 1.3 * reference_error(model)
        server.wait_idle()
        assert server.counter("accepted_draft_tokens") > 20


@pytest.mark.parametrize(
    ("family", "ranks", "dividing", "values"),
    [
        ("glm4_moe_lite", 2, 2, {}),
        ("glm_moe_dsa", 4, 2, {"kv_cache_dtype": "fp8"}),
        ("glm_moe_dsa", 4, 4, {"speculative_tokens": 2}),
        ("glm5_next", 2, 2, {"mode": "disaggregated"}),
    ],
    ids=str,
)
def test_a_divided_cache_is_as_close_to_the_oracle_as_an_undivided_one(
    checkpoint, tmp_path, family, ranks, dividing, values
):
    """The pool is so small that the second pass comes from the host cache."""
    model = checkpoint(None, drafts=True, **gpu_config(family))
    args = {"device": "cuda", "dtype": "bfloat16", "shards_per_gpu": 16, "mode": "colocated", "page_size": 64}
    args |= {"max_prefill_tokens": 256, "max_num_seqs": 16, "max_total_tokens": 2048, "max_state_checkpoints": 16}
    args |= {"host_cache_gib": 0.5, "adaptive_speculation": False} | values
    layout = {"model": str(model.folder), "tensor_parallel_size": ranks, "context_parallel_size": dividing}
    with Deployment(tmp_path, args | layout) as server:
        cold, warm = http_error(server, model, GPU_PROMPTS), http_error(server, model, GPU_PROMPTS)
        server.wait_idle()
        assert any(replica["host_hit_tokens"] for replica in server.replicas())
        assert server.counter("late_compilations") == 0
    undivided = low_precision_error(model, start(model.folder, **args))
    print(f"{family} divided by {dividing}: mean error {cold:.4f} cold, {warm:.4f} cached; undivided {undivided:.4f}")
    assert max(cold, warm) <= 1.3 * undivided


def errors_beside_one_ranks(model, tmp_path, layout, **values):
    """The worse of a cold and a cached pass in that layout, and the error of one rank alone."""
    args = {"device": "cuda", "dtype": "bfloat16", "shards_per_gpu": 8, "page_size": 64, "max_prefill_tokens": 256}
    args |= {"max_num_seqs": 24, "max_total_tokens": 32768, "host_cache_gib": 0, "adaptive_speculation": False} | values
    with Deployment(tmp_path, args | layout | {"model": str(model.folder)}) as server:
        cold, warm = http_error(server, model, GPU_PROMPTS), http_error(server, model, GPU_PROMPTS)
        server.wait_idle()
        assert server.counter("late_compilations") == 0
        assert (server.counter("accepted_draft_tokens") > 20) == bool(values.get("speculative_tokens"))
    one_rank = low_precision_error(model, start(model.folder, **args))
    print(f"{layout}: mean error {cold:.4f} cold, {warm:.4f} cached; one rank's {one_rank:.4f}")
    return max(cold, warm), one_rank


@pytest.mark.parametrize(
    ("family", "prefill", "decode", "values"),
    [
        ("glm4_moe", (2, 1), (1, 1), {}),
        ("glm4_moe", (1, 1), (2, 1), {"kv_cache_dtype": "fp8"}),
        ("glm4_moe_lite", (2, 1), (1, 1), {}),
        ("glm_moe_dsa", (2, 2), (1, 1), {"kv_cache_dtype": "fp8"}),
        ("glm5_next", (2, 2), (1, 1), {"speculative_tokens": 2}),
    ],
    ids=str,
)
def test_a_transfer_between_unlike_pools_is_as_close_to_the_oracle_as_one_rank(
    checkpoint, tmp_path, family, prefill, decode, values
):
    model, keys = checkpoint(None, drafts=True, **gpu_config(family)), ("tensor_parallel_size", "context_parallel_size")
    layout = {"prefill": dict(zip(keys, prefill, strict=True)), "decode": dict(zip(keys, decode, strict=True))}
    error, one_rank = errors_beside_one_ranks(model, tmp_path, layout, **values)
    assert error <= 1.3 * one_rank


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("family", ["glm4_moe", "glm_moe_dsa", "glm5_next"])
def test_two_stages_with_cuda_graphs_are_as_close_to_the_oracle_as_one_rank(checkpoint, tmp_path, family, drafts):
    """A colocated replica on a GPU captures both the graphs of decode and those of chunks."""
    model = checkpoint(None, drafts=True, **gpu_config(family))
    layout = {"mode": "colocated", "tensor_parallel_size": 1, "pipeline_parallel_size": 2}
    error, one_rank = errors_beside_one_ranks(model, tmp_path, layout, speculative_tokens=drafts)
    assert error <= 1.3 * one_rank


def test_two_stages_take_no_more_memory_under_a_flood_of_drafts_and_prompts(tmp_path):
    """At real widths. The first stage keeps KDA's inputs from step to step, among the chunks' large tensors."""
    folder = write_config("glm-5.3-flash-rank", tmp_path, n_routed_experts=16, num_nextn_predict_layers=1)
    args = {"model": str(folder), "load_format": "dummy", "device": "cuda", "shards_per_gpu": 8, "mode": "colocated"}
    args |= {"tensor_parallel_size": 1, "pipeline_parallel_size": 2, "max_prefill_tokens": 8192, "max_num_seqs": 32}
    args |= {"speculative_tokens": 3, "adaptive_speculation": False, "max_model_len": 20000, "host_cache_gib": 0}
    lengths = random.Random(0).choices([20, 300, 3000, 8000, 17000], k=128)
    server = Deployment(tmp_path, args | {"max_total_tokens": 262144, "max_state_checkpoints": 64})
    (server.faults / "report-growth").touch()
    with server:
        server.complete_together([random_prompt(length, seed) for seed, length in enumerate(lengths)], 24, clients=32)
        server.wait_idle()
        assert server.counter("draft_tokens") > 1000 and server.counter("late_compilations") == 0
    grown_mib = [int((server.faults / f"grown-decode-{rank}").read_text()) / 2**20 for rank in range(2)]
    print(f"the stages grew by {grown_mib} MiB")
    assert max(grown_mib) <= 32  # torch keeps small tensors apart from the arena


def test_both_fast_paths_pass_their_checks_and_serve(checkpoint, tmp_path):
    """The long prompt is overlapped. Where rounding changes a token's experts, one prompt's error can double."""
    model = checkpoint(None, drafts=True, **gpu_config("glm4_moe_lite") | {"max_position_embeddings": 13312})
    args = {"model": str(model.folder), "device": "cuda", "shards_per_gpu": 16, "mode": "colocated"}
    args |= {"tensor_parallel_size": 2, "context_parallel_size": 2, "max_prefill_tokens": 12800, "max_num_seqs": 24}
    with Deployment(tmp_path, args | {"max_total_tokens": 16384, "host_cache_gib": 0}) as server:
        [replica] = server.replicas()
        assert replica["peer_all_reduce"] and replica["overlap_all_reduce"], server.log
        short, long = http_error(server, model, GPU_PROMPTS), http_error(server, model, [random_prompt(12401)])
        server.wait_idle()
        assert server.counter("late_compilations") == 0
    whole = start(model.folder, **args | {"tensor_parallel_size": 1, "context_parallel_size": 1, "dtype": "bfloat16"})
    one_rank = low_precision_error(model, whole)
    print(f"mean error {short:.4f} after short prompts, {long:.4f} after a long one; one rank's {one_rank:.4f}")
    assert short <= 1.3 * one_rank and long <= 2 * one_rank
