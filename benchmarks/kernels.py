"""Times the experts, the router and the dense GEMM at one TP4 rank's shapes: python -m benchmarks.kernels

A figure is the median of 20 CUDA-graph replays. A graph holds several calls, between which routes and weights
rotate, so that L2 doesn't serve the weights.
"""

from functools import partial

import torch

from benchmarks import report
from benchmarks.timing import microseconds
from glm_ray.kernels.interface import FP8, Routing, Weight
from glm_ray.kernels.triton import backend as gpu

_TOP_K = 8


def random_weight(block: tuple[int, int], *shape: int) -> Weight:
    *experts, rows, columns = shape
    values = torch.randn(shape, dtype=torch.bfloat16).mul_(100).clamp_(-448, 448).to(FP8)
    return Weight(values, (torch.rand(*experts, rows // block[0], columns // block[1]) + 1) * 1e-4, block[1])


def _experts(title: str, experts: int, hidden: int, width: int, block_scaled: bool) -> None:
    """From bf16 tokens and chosen routes to summed bf16 output."""
    report.heading(f"routed experts, {title}, tokens", "µs")
    gate_up = random_weight((128, 128) if block_scaled else (1, hidden), experts, 2 * width, hidden)
    down = random_weight((128, 128) if block_scaled else (1, width), experts, hidden, width)

    def run(x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> None:
        gpu.routed_experts(gpu.quantise(x, gate_up.input_group), expert_ids, weights, gate_up, down, x.dtype)

    def measure(name: str, tokens: int, popularity: torch.Tensor) -> None:
        x, chances = torch.randn(tokens, hidden, dtype=torch.bfloat16), popularity.expand(tokens, -1)
        routes = [chances.multinomial(_TOP_K).int() for _ in range(16 if tokens <= 64 else 3)]
        report.row(name, microseconds([partial(run, x, ids, torch.rand(tokens, _TOP_K)) for ids in routes]))

    for tokens in (1, 4, 16, 64, 256, 1024, 4096, 16384):
        measure(f"{tokens:,}", tokens, torch.ones(experts))
    for tokens in (1024, 4096, 16384):
        measure(f"{tokens:,}, skewed", tokens, 1 / (1 + torch.randperm(experts)))  # Zipf's law


def _top_k() -> None:
    report.heading("grouped top-k", "µs")
    for experts, groups, kept in ((160, 1, 1), (256, 1, 1), (288, 1, 1), (256, 8, 4)):
        routing, bias = Routing(_TOP_K, num_groups=groups, kept_groups=kept), torch.randn(experts) * 0.1
        for tokens in (1, 64, 1024, 16384):
            calls = [partial(gpu.grouped_top_k, torch.randn(tokens, experts), bias, routing) for _ in range(16)]
            report.row(f"{experts} experts in {groups} groups, {tokens:,} tokens", microseconds(calls))


def _dense() -> None:
    report.heading("block FP8 GEMM, k 4096, n 6144, tokens", "µs")
    weights = [random_weight((128, 128), 6144, 4096) for _ in range(8)]
    for tokens in (1, 64, 16384):
        x = gpu.quantise(torch.randn(tokens, 4096, dtype=torch.bfloat16), 128)
        report.row(f"{tokens:,}", microseconds([partial(gpu.linear, x, weight, torch.bfloat16) for weight in weights]))


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    _experts("GLM-5.2, block FP8", 256, 6144, 512, block_scaled=True)
    _experts("GLM-4.6, per-channel FP8", 160, 5120, 384, block_scaled=False)
    _top_k()
    _dense()
