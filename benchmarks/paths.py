"""One prompt cold, cached and in a batch, against the reference kernels: python -m benchmarks.paths dummy|stable

Random weights amplify a rounding error with every layer, so on `dummy` the paths end far apart, in any kernels.
`stable` scales the same weights so that errors stay small, and then plants faults to show what the comparison can see.
The model is one TP8 rank's share of all 78 layers of GLM-5.2, and needs 100 GiB of GPU memory. With
`--expert-sets 10` it needs 20 GiB, and has the same shapes.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.forcing import generate_forced
from benchmarks.slices import GLM_52_RANK8_DEEP
from glm_ray.config.settings import Settings
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels import reference
from glm_ray.kernels.interface import Activations, Weight
from glm_ray.kernels.runtime.dispatch import backend_for
from glm_ray.models.interface import BuildContext
from glm_ray.models.layers.moe import MixtureOfExperts
from glm_ray.models.loader.sources import Dummy
from glm_ray.models.loader.stage_tensors import layer_of
from glm_ray.models.loader.stored import Shape
from glm_ray.replica.base_engine import Launched
from glm_ray.replica.local import local_worker
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.worker.cuda_graphs import Graphs
from glm_ray.worker.worker import Worker

_PROMPT_TOKENS, _OUTPUT_TOKENS = 3000, 5
_NEIGHBOUR_TOKENS = (1, 300, 1000)  # they come first, so the prompt is cut between two chunks
_CHUNK_TOKENS = 4096
# By the first part that a tensor's name has. Attention is sharpened, or it would average its values away.
_STABLE_GAINS = {"q_b_proj": 3, "o_proj": 1 / 8, "shared_experts.down_proj": 1 / 32, "down_proj": 1 / 64}


class StableDummy(Dummy):
    def draw(self, name: str, shape: Shape) -> Tensor:
        gain = next((gain for part, gain in _STABLE_GAINS.items() if part in name), 1)
        return super().draw(name, shape).mul_(gain)


def _sharing_experts(sets: int) -> type[MixtureOfExperts]:
    """Layers share so many sets of experts, in rotation. Each keeps its own router."""
    # Holding the context keeps its id from being reused.
    loaded: dict[tuple[int, int], tuple[Weight, Weight, BuildContext]] = {}

    class SharingExperts(MixtureOfExperts):
        def __init__(self, context: BuildContext, prefix: str) -> None:
            super().__init__(context, prefix)
            key = id(context), (layer_of(prefix) or 0) % sets
            self._gate_up, self._down, _ = loaded.setdefault(key, (self._gate_up, self._down, context))

    return SharingExperts


class Paths:
    """Each gives log-probabilities [output tokens, vocabulary] for the same prompt and the same forced output."""

    def __init__(self, worker: Worker) -> None:
        self._worker, random = worker, np.random.default_rng(0)
        self._prompt, self._output, *self._neighbours = (
            random.integers(worker.config.vocab_size, size=tokens).tolist()
            for tokens in (_PROMPT_TOKENS, _OUTPUT_TOKENS, *_NEIGHBOUR_TOKENS)
        )

    def cold(self) -> np.ndarray:
        self._scheduler = self._worker.new_scheduler()
        return self._run(self._scheduler, self._worker.runner.launch, [], is_cached=False)

    def cached(self, wrong_pages: int = 0) -> np.ndarray:
        """Call it after `cold`. The first `wrong_pages` entries of the page table repeat the next ones."""

        def launch(step: SchedulerOutput) -> Launched:
            for _, first_index, pages in step.new_pages:
                if first_index == 0:
                    pages[:wrong_pages] = pages[wrong_pages : 2 * wrong_pages]
            return self._worker.runner.launch(step)

        return self._run(self._scheduler, launch, [], is_cached=True)

    def batched(self) -> np.ndarray:
        return self._run(self._worker.new_scheduler(), self._worker.runner.launch, self._neighbours, is_cached=False)

    def all(self) -> dict[str, np.ndarray]:
        return {"cold": self.cold(), "cached": self.cached(), "in a batch": self.batched()}

    def _run(
        self,
        scheduler: Scheduler,
        launch: Callable[[SchedulerOutput], Launched],
        neighbours: list[list[int]],
        is_cached: bool,
    ) -> np.ndarray:
        prompts, vocab_size = [*neighbours, self._prompt], self._worker.config.vocab_size
        tokens = generate_forced(scheduler, launch, prompts, [self._output] * len(prompts), vocab_size)[-1]
        if bool(tokens[0].cached_tokens) != is_cached:
            raise RuntimeError(f"{tokens[0].cached_tokens} of the prompt's tokens came from the prefix cache")
        return np.array([[logprob for _, logprob in sorted(token.top_logprobs)] for token in tokens])


@contextmanager
def replacing(worker: Worker, **operations: Any) -> Iterator[None]:
    """Graphs are off meanwhile, since they hold the operations that they were captured with."""
    with (
        mock.patch.multiple(backend_for(worker.device), **operations),
        mock.patch.object(Graphs, "size_for", return_value=None),
    ):
        yield


def _nudged_norm(residual: Tensor, update: Tensor | None, *rest: Any) -> tuple[Tensor, Activations]:
    """Flips the last bit of one embedding value in 64. Only the first layer's norm has no update."""
    if update is None:
        residual.view(torch.int16)[:, ::64] ^= 1
    return reference.norm.add_rms_norm(residual, update, *rest)


def _with_faults(worker: Worker, paths: Paths) -> dict[str, np.ndarray]:
    operations = backend_for(worker.device)
    select_best, grouped_top_k = operations.select_best, operations.grouped_top_k

    def select_worst(scores: Tensor, *rest: Any) -> None:
        select_best(scores.neg_(), *rest)

    def next_experts(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return grouped_top_k(logits.roll(1, 1), *rest)

    paths.cold()
    results = {f"cached, with {count} of its pages wrong": paths.cached(wrong_pages=count) for count in (1, 4)}
    with replacing(worker, select_best=select_worst):
        results["cold, selecting the worst keys"] = paths.cold()
    with replacing(worker, grouped_top_k=next_experts):
        results["cold, routed to the wrong experts"] = paths.cold()
    return results


def print_comparison(worker: Worker, plants_faults: bool) -> None:
    paths = Paths(worker)
    results = {"GPU": paths.all() | {"cold, again": paths.cold()}}
    if plants_faults:
        results["GPU"] |= _with_faults(worker, paths)
    with replacing(worker, **{name: getattr(reference, name) for name in reference.__all__}):
        results["reference"] = paths.all()
        with replacing(worker, add_rms_norm=_nudged_norm):
            results["reference"]["cold, with last bits flipped"] = paths.cold()

    expected = results["reference"]["cold"]
    second, best = np.sort(expected[0])[-2:]
    print(f"Log-probabilities have a standard deviation of {expected.std():.2f}.")
    print(f"The reference's first token is ahead by {best - second:.3f}. Errors are means over the vocabulary.\n")
    print("| Kernels | Path | First token | Error from the reference, cold | Over the next tokens | From own cold |")
    print("|---|---|---|---|---|---|")
    for kernels, by_path in results.items():
        for path, logprobs in by_path.items():
            errors, cold_error = abs(logprobs - expected).mean(1), abs(logprobs - by_path["cold"])[0].mean()
            figures = f"{errors[0]:.3f} | {errors[1:].mean():.3f} | {cold_error:.3f}"
            print(f"| {kernels} | {path} | {logprobs[0].argmax()} | {figures} |")


def start(config: dict[str, Any], is_stable: bool, expert_sets: int, device: str) -> Worker:
    settings: dict[str, Any] = {"device": device, "dtype": "bfloat16", "load_format": "dummy", "mode": "colocated"}
    settings |= {"tensor_parallel_size": 1}
    sizes = {"max_prefill_tokens": _CHUNK_TOKENS, "max_num_seqs": 4, "max_total_tokens": 8192, "page_size": 64}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("glm_ray.worker.worker.Dummy", StableDummy if is_stable else Dummy),
        mock.patch("glm_ray.models.layers.decoder_layer.MixtureOfExperts", _sharing_experts(expert_sets)),
    ):
        Path(folder, "config.json").write_text(json.dumps(config))
        return local_worker(Settings.parse({"model": folder} | settings | sizes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", choices=["dummy", "stable"])
    parser.add_argument("--expert-sets", type=int, default=GLM_52_RANK8_DEEP["num_hidden_layers"])
    arguments = parser.parse_args()
    is_stable = arguments.weights == "stable"
    print_comparison(start(GLM_52_RANK8_DEEP, is_stable, arguments.expert_sets, "cuda"), plants_faults=is_stable)
