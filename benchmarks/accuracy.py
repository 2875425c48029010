"""Perplexity of the recast demo model on one GPU, against transformers in float32: python -m benchmarks.accuracy"""

import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.forcing import generate_forced
from benchmarks.recast import demo_source, recast
from glm_ray.config.settings import Settings
from glm_ray.ipc.requests import Request
from glm_ray.replica.engine import Engine
from glm_ray.replica.local import local_worker
from glm_ray.worker.worker import Worker

WINDOWS, WINDOW_TOKENS = 11, 2048
WEIGHT_FORMATS: dict[str | None, str] = {None: "bf16", "channel": "per-channel FP8", "block": "block FP8"}
CACHE_FORMATS = {"auto": "bf16", "fp8": "FP8"}
HEADING = (
    "| Weights | KV cache | Kernels | Perplexity | Change | Top-1 agreement | Mean log-probability error |\n"
    "|---|---|---|---|---|---|---|"
)
_SHORTEST_PARAGRAPH = 80


class Predictions(NamedTuple):
    """For each token after a window's first: [windows, tokens - 1]."""

    logprobs: np.ndarray
    likeliest_ids: np.ndarray

    @property
    def perplexity(self) -> float:
        return float(np.exp(-self.logprobs.mean(dtype=np.float64)))


class Comparison(NamedTuple):
    perplexity: float
    perplexity_change: float  # as a fraction of transformers'
    top_1_agreement: float
    mean_logprob_error: float

    def table_row(self, quantisation: str | None, kv_cache_dtype: str, kernels: str) -> str:
        return (
            f"| {WEIGHT_FORMATS[quantisation]} | {CACHE_FORMATS[kv_cache_dtype]} | {kernels} | {self.perplexity:.3f} "
            f"| {self.perplexity_change:+.2%} | {self.top_1_agreement:.1%} | {self.mean_logprob_error:.3f} |"
        )


def compare(actual: Predictions, expected: Predictions) -> Comparison:
    return Comparison(
        actual.perplexity,
        actual.perplexity / expected.perplexity - 1,
        float((actual.likeliest_ids == expected.likeliest_ids).mean()),
        float(abs(actual.logprobs - expected.logprobs).mean()),
    )


def prose_windows(source: Path) -> list[list[int]]:
    """The language reference that comes with Python, without its code, tables, lists and repeated paragraphs."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    paragraphs = (" ".join(block.split()) for block in blocks if re.fullmatch(r"[A-Z](.|\n\S)*\.", block))
    text = "\n\n".join(paragraph for paragraph in dict.fromkeys(paragraphs) if len(paragraph) >= _SHORTEST_PARAGRAPH)
    token_ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    return np.reshape(token_ids[: WINDOWS * WINDOW_TOKENS], (WINDOWS, WINDOW_TOKENS)).tolist()


@torch.inference_mode()
def through_transformers(source: Path, windows: list[list[int]], device: str) -> Predictions:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, device_map=device)
    chosen, likeliest = [], []
    for window in torch.tensor(windows, device=device):
        logprobs = model(window[None, :-1], use_cache=False).logits[0].log_softmax(1)
        chosen.append(logprobs.gather(1, window[1:, None])[:, 0].tolist())
        likeliest.append(logprobs.argmax(1).tolist())
    return Predictions(np.array(chosen), np.array(likeliest))


def through_prefill(worker: Worker, windows: list[list[int]]) -> Predictions:
    requests = [Request(str(index), window, 1, prompt_logprobs=1) for index, window in enumerate(windows)]
    outputs = Engine(worker.new_scheduler(), worker.runner.launch).generate(requests).values()
    scores = np.array([np.frombuffer(token.prompt_scores, np.float32).reshape(-1, 2, 2) for [token] in outputs])
    return Predictions(scores[:, :, 0, 1], scores[:, :, 1, 0].astype(int))


def through_decode(worker: Worker, windows: list[list[int]]) -> Predictions:
    """Token by token: the first window alone, and the others in one batch."""
    outputs = []
    for batch in (windows[:1], windows[1:]):
        prompts, forced = [window[:1] for window in batch], [window[1:] for window in batch]
        outputs += generate_forced(worker.new_scheduler(), worker.runner.launch, prompts, forced, top_logprobs=1)
    return Predictions(
        np.array([[token.logprob for token in tokens] for tokens in outputs]),
        np.array([[token.top_logprobs[0][0] for token in tokens] for tokens in outputs]),
    )


PATHS = {"prefill": through_prefill, "decode": through_decode}


def start(folder: Path, kv_cache_dtype: str) -> Worker:
    """A chunk is a window and a half, so that some windows go on from cached keys."""
    settings = {"model": str(folder), "device": "cuda", "dtype": "bfloat16", "kv_cache_dtype": kv_cache_dtype}
    sizes = {"max_prefill_tokens": WINDOW_TOKENS * 3 // 2, "max_num_seqs": 16, "max_total_tokens": 24576}
    replica = {"mode": "colocated", "tensor_parallel_size": 1, "prefix_cache": False, "shards_per_gpu": 8}
    return local_worker(Settings.parse(settings | sizes | replica))


def main() -> None:
    source = demo_source()
    windows = prose_windows(source)
    expected = through_transformers(source, windows, "cuda")
    print(f"{expected.logprobs.size:,} tokens on {torch.cuda.get_device_name()}.")
    print(f"transformers' perplexity in float32 is {expected.perplexity:.3f}.\n\n{HEADING}", flush=True)
    for quantisation in WEIGHT_FORMATS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = recast(source, Path(scratch, "model"), quantisation)
            for kv_cache_dtype in CACHE_FORMATS:
                worker = start(folder, kv_cache_dtype)
                for kernels, predict in PATHS.items():
                    comparison = compare(predict(worker, windows), expected)
                    print(comparison.table_row(quantisation, kv_cache_dtype, kernels), flush=True)


if __name__ == "__main__":
    main()
