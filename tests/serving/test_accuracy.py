"""Trained weights under `glm-ray serve` in two pools, with all shards on one GPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks import accuracy
from benchmarks.recast import demo_source, dequantise, recast
from glm_ray.kernels.runtime import devices
from tests.support.client import wait_until
from tests.support.profiling import HOPPER_DECODE_KERNELS, HOPPER_PREFILL_KERNELS, PORTABLE_GEMM
from tests.support.server import Server, serve_config

pytestmark = pytest.mark.gpu
ROLES = ("prefill", "decode")
HOPPER_FP8_KERNELS = (HOPPER_PREFILL_KERNELS, HOPPER_DECODE_KERNELS)
HOPPER_PACKED_KERNELS = ({"packed_gemm", "pack", "chunk_attention"}, {"packed_skinny"})
ANSWERS = {
    "What is the capital of France?": "The capital of France is Paris",
    "Which planet is the largest in our solar system?": "Jupiter",
}


def ask(server, question):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 24}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def through_http(server, window):
    scored = server.complete(window, 1, prompt_logprobs=1)["choices"][0]["prompt_logprobs"][1:]
    logprobs = [by_id[str(token_id)]["logprob"] for by_id, token_id in zip(scored, window[1:], strict=True)]
    likeliest_ids = [int(min(by_id, key=lambda token_id: by_id[token_id]["rank"])) for by_id in scored]
    return accuracy.Predictions(np.array([logprobs]), np.array([likeliest_ids]))


def profile_by_shard(server, prompt, ranks):
    (server.faults / "profile").touch()
    server.complete(prompt, 4)
    (server.faults / "profile").unlink()
    server.complete(prompt[:2], 2)
    paths = {role: [server.faults / f"kernels-{role}-{rank}.json" for rank in range(ranks)] for role in ROLES}
    wait_until(lambda: all(path.exists() for by_rank in paths.values() for path in by_rank), "every shard's profile")
    return {role: [json.loads(path.read_text()) for path in by_rank] for role, by_rank in paths.items()}


@pytest.mark.parametrize(("quantisation", "ranks"), [("block", 4), ("nvfp4", 1), ("int4", 1)])
def test_the_recast_demo_answers_in_english_through_the_tuned_kernels(tmp_path, quantisation, ranks):
    """FP8 is compared with the weights that it was made from, and 4 bits with their dequantised values."""
    source = demo_source()
    windows = accuracy.prose_windows(source)
    folder, is_fp8 = recast(source, tmp_path / "model", quantisation), quantisation == "block"
    args = {"model": str(folder), "device": "cuda", "shards_per_gpu": 8, "tensor_parallel_size": ranks}
    args |= {"max_prefill_tokens": 1024, "max_num_seqs": 4, "max_total_tokens": 8192}
    with Server(tmp_path, serve_config(args, import_path="tests.support.profiling:build")) as server:
        assert [(replica["role"], len(replica["shard_pids"])) for replica in server.replicas()] == [
            (role, ranks) for role in ROLES
        ]
        with ThreadPoolExecutor(len(ANSWERS)) as pool:
            answers = list(pool.map(lambda question: ask(server, question), ANSWERS))
        print("", *answers, sep="\n")
        actual = through_http(server, windows[0])
        profiles = profile_by_shard(server, windows[1][:1024], ranks)
        assert server.replicas("decode")[0]["kv_tokens_received"] > 1024

    oracle = source if is_fp8 else dequantise(folder, tmp_path / "plain")
    print(result := accuracy.compare(actual, accuracy.through_transformers(oracle, windows[:1], "cuda")))
    for role, by_rank in profiles.items():
        print(role, {name[:40]: count for name, count in by_rank[0].items()})
    assert all(words in answer for words, answer in zip(ANSWERS.values(), answers, strict=True))
    assert abs(result.perplexity_change) <= (0.03 if is_fp8 else 0.01)
    if devices.architecture(torch.device("cuda", 0)).tuned_kernels:
        for role, kernels in zip(ROLES, HOPPER_FP8_KERNELS if is_fp8 else HOPPER_PACKED_KERNELS, strict=True):
            assert all(counts.keys() >= kernels and PORTABLE_GEMM not in counts for counts in profiles[role])
