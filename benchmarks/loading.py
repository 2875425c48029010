"""How fast four ranks load into the host's memory, beside the disk's own speed: python -m benchmarks.loading FOLDER

It writes 8 GB of layers of GLM-5.2's widths into a new folder there, and removes them afterwards.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from benchmarks import report
from benchmarks.slices import SLICES
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.kernels import reference
from glm_ray.models.families import build_model
from glm_ray.models.interface import RankContext
from glm_ray.models.loader.read_ahead import ReadAhead, layer_of
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Shapes
from glm_ray.models.loader.stored import Shape
from glm_ray.worker.profile_run import META
from glm_ray.worker.worker import Worker

_CONFIG = SLICES["glm-5.2-rank"] | {"num_attention_heads": 64, "moe_intermediate_size": 2048, "vocab_size": 8192}
_CONFIG |= {"num_hidden_layers": 6, "first_k_dense_replace": 0, "n_routed_experts": 32}
_SETTINGS = Settings(model="loading", device="cpu", dtype="bfloat16")


def weight_shapes(config: ModelConfig, settings: Settings) -> dict[str, Shape]:
    """Every weight that the model loads, by name. Each layer's first routed expert stands for the others."""
    source = Shapes(config)
    with patch.object(source, "tensors_for", wraps=source.tensors_for) as tensors_for:
        reader = TensorReader(source, META, torch.bfloat16, lambda _: None)
        build_model(RankContext.of(settings, config, 0, reference, META), reader, settings.uses_draft_layer(config))
    shapes = {}
    for call in tensors_for.call_args_list:
        name, shape = call.args
        for expert in range(config.n_routed_experts if ".experts.0." in name else 1):
            shapes[name.replace(".experts.0.", f".experts.{expert}.")] = shape
    return shapes


def write(folder: Path) -> list[Path]:
    """A file for each layer, and one for the rest."""
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    config = read_config(folder)
    tensors_by_layer: defaultdict[int | None, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, shape in weight_shapes(config, _SETTINGS).items():
        tensors_by_layer[layer_of(name)] |= Shapes(config).empty(name, shape)
    for layer, tensors in tensors_by_layer.items():
        filled = {name: torch.ones_like(tensor, device="cpu") for name, tensor in tensors.items()}
        save_file(filled, folder / f"{layer}.safetensors")
    os.sync()
    return list(folder.glob("*.safetensors"))


def load(folder: Path) -> None:
    def load_rank(rank: int) -> None:
        torch.set_num_threads(1)
        Worker(_SETTINGS, read_config(folder), "decode", rank, torch.device("cpu"), lambda _: None).load(folder)

    processes = [multiprocessing.get_context("fork").Process(target=load_rank, args=(rank,)) for rank in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a rank failed")


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        buffer = bytearray(2**23)
        while file.readinto(buffer):
            pass


def measure(folder: Path, repeats: int) -> None:
    paths = write(folder)

    def rate(run: Callable[[], object], is_cold: bool = True) -> float:
        if is_cold:
            drop_from_page_cache(paths)
        started_s = time.perf_counter()
        run()
        return sum(path.stat().st_size for path in paths) / (time.perf_counter() - started_s) / 1e9

    def without_reading_ahead() -> None:
        with patch.object(ReadAhead, "reach"):
            load(folder)

    runs: dict[str, Callable[[], float]] = {
        "four threads that only read": lambda: rate(lambda: list(ThreadPoolExecutor(4).map(read_through, paths))),
        "loading, from the page cache": lambda: rate(lambda: load(folder), is_cold=False),
        "loading": lambda: rate(lambda: load(folder)),
        "loading, without reading ahead": lambda: rate(without_reading_ahead),
    }
    rounds = [[run() for run in runs.values()] for _ in range(repeats)]
    report.heading("", "GB/s")
    for name, rates in zip(runs, zip(*rounds, strict=True), strict=True):
        report.row(name, rates)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory(dir=(arguments := parser.parse_args()).folder) as scratch:
        measure(Path(scratch), arguments.repeats)
