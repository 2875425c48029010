"""Trained weights through the GPU kernels, against transformers in float32."""

import json

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import accuracy
from benchmarks.recast import demo_source, dequantise, recast
from glm_ray.config.checkpoint_files import read_json
from glm_ray.config.settings import Settings
from glm_ray.kernels.runtime import devices
from glm_ray.models.loader import demo
from glm_ray.replica.local import local_worker
from glm_ray.worker.cuda_graphs import StagedGraphs
from tests.support.checkpoints import random_prompt
from tests.support.comparison import SMALL_SIZES
from tests.support.profiling import (
    HOPPER_DECODE_KERNELS,
    HOPPER_PREFILL_KERNELS,
    PORTABLE_GEMM,
    gpu_profile,
    launch_counts,
)

MAX_PERPLEXITY_CHANGE = (0.005, 0.03, 0.06)  # by how many of the weights and the cache are FP8


def write_small_source(folder):
    """The source model's widths in four layers, with an epsilon and norm weights that matter."""
    torch.manual_seed(0)
    widths = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(**widths, num_hidden_layers=4, vocab_size=256, rms_norm_eps=0.01, tie_word_embeddings=True)
    model = LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 3)
    model.bfloat16().save_pretrained(folder)
    older_keys = {"rope_theta": 10000.0, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | older_keys))
    for name in demo.COPIED:
        (folder / name).write_text("{}")
    return folder


def test_the_recast_computes_the_same_function_through_prefill_and_decode(tmp_path):
    source, windows = write_small_source(tmp_path / "source"), [random_prompt(15, seed) for seed in range(3)]
    folder = recast(source, tmp_path / "recast", None)
    worker = local_worker(
        Settings.parse({"model": str(folder), "mode": "colocated", "tensor_parallel_size": 1} | SMALL_SIZES)
    )
    expected = accuracy.through_transformers(source, windows, "cpu")
    for predict in accuracy.PATHS.values():
        actual = predict(worker, windows)
        np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=1e-4)
        np.testing.assert_array_equal(actual.likeliest_ids, expected.likeliest_ids)


@pytest.fixture(scope="module")
def windows():
    return accuracy.prose_windows(demo_source())


@pytest.fixture(scope="module")
def expected(windows):
    return accuracy.through_transformers(demo_source(), windows, "cuda")


def kernels_launched(predict, worker, windows):
    with gpu_profile() as profiler:
        predict(worker, windows)
    return launch_counts(profiler).keys()


@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache_dtype", accuracy.CACHE_FORMATS)
@pytest.mark.parametrize("quantisation", accuracy.WEIGHT_FORMATS)
def test_perplexity_on_prose(tmp_path, monkeypatch, windows, expected, quantisation, kv_cache_dtype):
    worker = accuracy.start(recast(demo_source(), tmp_path / "model", quantisation), kv_cache_dtype)
    replayed, replay = [], StagedGraphs.replay
    monkeypatch.setattr(StagedGraphs, "replay", lambda graphs, size: replayed.append(graphs) or replay(graphs, size))
    results = {path: accuracy.compare(predict(worker, windows), expected) for path, predict in accuracy.PATHS.items()}
    print(f"\n{expected.logprobs.size:,} tokens, on which transformers' perplexity is {expected.perplexity:.3f}")
    print(*(result.table_row(quantisation, kv_cache_dtype, path) for path, result in results.items()), sep="\n")

    assert expected.logprobs.size >= 20_000 and expected.perplexity < 30
    max_change = MAX_PERPLEXITY_CHANGE[(quantisation is not None) + (kv_cache_dtype == "fp8")]
    assert all(abs(result.perplexity_change) <= max_change for result in results.values())
    assert replayed.count(worker.runner.decode_graphs) == 2 * (accuracy.WINDOW_TOKENS - 1)
    if devices.architecture(worker.device).tuned_kernels:
        in_prefill = kernels_launched(accuracy.through_prefill, worker, windows[:2])
        in_decode = kernels_launched(accuracy.through_decode, worker, [window[:3] for window in windows])
        assert in_prefill >= HOPPER_PREFILL_KERNELS
        assert in_decode >= HOPPER_DECODE_KERNELS
        assert PORTABLE_GEMM not in in_prefill | in_decode


@pytest.mark.gpu
@pytest.mark.parametrize("quantisation", ["nvfp4", "int4"])
def test_4_bit_weights_have_the_perplexity_of_their_dequantised_values(tmp_path, windows, quantisation):
    folder = recast(demo_source(), tmp_path / "model", quantisation)
    expected = accuracy.through_transformers(dequantise(folder, tmp_path / "plain"), windows, "cuda")
    worker = accuracy.start(folder, "auto")
    results = {path: accuracy.compare(predict(worker, windows), expected) for path, predict in accuracy.PATHS.items()}
    print(f"\ntransformers' perplexity is {expected.perplexity:.3f}: {results}")
    assert expected.perplexity < 60 and all(abs(result.perplexity_change) <= 0.01 for result in results.values())
    if devices.architecture(worker.device).tuned_kernels:
        launched = kernels_launched(accuracy.through_decode, worker, [window[:3] for window in windows])
        assert launched >= {"packed_skinny", "packed_gemm"} and PORTABLE_GEMM not in launched
