"""Times the experts, the router and the dense GEMM at one TP4 rank's shapes: python -m benchmarks.kernels

A figure is the median of 20 CUDA-graph replays. A graph holds several calls, between which routes and weights
rotate, so that L2 doesn't serve the weights.
"""

import argparse
from functools import partial

import torch

from benchmarks import report
from benchmarks.timing import microseconds
from glm_ray.kernels.interface import FP8, Routing, Weight
from glm_ray.kernels.triton import backend as gpu
from glm_ray.tools.doctor import operands

_TOP_K = 8


def random_weight(block: tuple[int, int], *shape: int) -> Weight:
    *count, rows, columns = shape
    values = torch.randn(shape, dtype=torch.bfloat16).mul_(100).clamp_(-448, 448).to(FP8)
    return Weight(values, (torch.rand(*count, rows // block[0], columns // block[1]) + 1) * 1e-4, block[1])


def _experts(title: str, gate_up: Weight, down: Weight) -> None:
    """From bf16 tokens and chosen routes to summed bf16 output. The megabytes are those of the chosen experts."""
    report.heading(f"routed experts, {title}, tokens", "µs")
    num_experts, hidden = len(gate_up.values), gate_up.shape[1]
    tensors = (gate_up.values, gate_up.scale, down.values, down.scale)
    expert_bytes = sum(tensor[0].nbytes for tensor in tensors if tensor is not None)

    def run(x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> None:
        gpu.routed_experts(gpu.quantise(x, gate_up.input_group), expert_ids, weights, gate_up, down, x.dtype)

    def measure(name: str, tokens: int, popularity: torch.Tensor) -> None:
        x, chances = torch.randn(tokens, hidden, dtype=torch.bfloat16), popularity.expand(tokens, -1)
        routes = [chances.multinomial(_TOP_K).int() for _ in range(16 if tokens <= 64 else 3)]
        megabytes = sum(len(ids.unique()) for ids in routes) / len(routes) * expert_bytes / 1e6
        calls = [partial(run, x, ids, torch.rand(tokens, _TOP_K)) for ids in routes]
        report.row(f"{name}, {megabytes:,.0f} MB", microseconds(calls))

    for tokens in (1, 4, 16, 64, 256, 1024, 4096, 16384):
        measure(f"{tokens:,}", tokens, torch.ones(num_experts))
    for tokens in (1024, 4096, 16384):
        measure(f"{tokens:,}, skewed", tokens, 1 / (1 + torch.randperm(num_experts)))  # Zipf's law


def experts() -> None:
    _experts(
        "GLM-5.2, block FP8", random_weight((128, 128), 256, 1024, 6144), random_weight((128, 128), 256, 6144, 512)
    )
    _experts(
        "GLM-4.6, per-channel FP8", random_weight((1, 5120), 160, 768, 5120), random_weight((1, 384), 160, 5120, 384)
    )


def packed_experts() -> None:
    for form in ("nvfp4", "int4"):
        _experts(
            f"GLM-5.2, {form}",
            operands.random_weight(form, 256, 1024, 6144),
            operands.random_weight(form, 256, 6144, 512),
        )


def top_k() -> None:
    report.heading("grouped top-k", "µs")
    for num_experts, groups, kept in ((160, 1, 1), (256, 1, 1), (288, 1, 1), (256, 8, 4)):
        routing, bias = Routing(_TOP_K, num_groups=groups, kept_groups=kept), torch.randn(num_experts) * 0.1
        for tokens in (1, 64, 1024, 16384):
            calls = [partial(gpu.grouped_top_k, torch.randn(tokens, num_experts), bias, routing) for _ in range(16)]
            report.row(f"{num_experts} experts in {groups} groups, {tokens:,} tokens", microseconds(calls))


def dense() -> None:
    report.heading("block FP8 GEMM, k 4096, n 6144, tokens", "µs")
    weights = [random_weight((128, 128), 6144, 4096) for _ in range(8)]
    for tokens in (1, 64, 16384):
        x = gpu.quantise(torch.randn(tokens, 4096, dtype=torch.bfloat16), 128)
        report.row(f"{tokens:,}", microseconds([partial(gpu.linear, x, weight, torch.bfloat16) for weight in weights]))


TABLES = {table.__name__: table for table in (experts, packed_experts, top_k, dense)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=TABLES)
    names = parser.parse_args().tables
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for name in names:
        TABLES[name]()
