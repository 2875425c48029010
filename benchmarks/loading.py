"""How fast four ranks load into the host's memory, beside the disk's own speed: python -m benchmarks.loading FOLDER

It writes 8 GB of layers of GLM-5.2's widths into a new folder there, and removes them afterwards.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from benchmarks import report
from benchmarks.slices import SLICES
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.distributed.group import Group
from glm_ray.kernels import reference
from glm_ray.models.families import build_model
from glm_ray.models.loader.loader import Loader
from glm_ray.models.loader.read_ahead import ReadAhead, layer_of
from glm_ray.models.loader.sources import Shapes
from glm_ray.worker.profile_run import META
from glm_ray.worker.worker import Worker

_CONFIG = SLICES["glm-5.2-rank"] | {"num_attention_heads": 64, "moe_intermediate_size": 2048, "vocab_size": 8192}
_CONFIG |= {"num_hidden_layers": 6, "first_k_dense_replace": 0, "n_routed_experts": 32}
_SETTINGS = Settings(model="loading", device="cpu", dtype="bfloat16")


def write(folder: Path) -> list[Path]:
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    shapes = Shapes(config := read_config(folder))
    with patch.object(shapes, "read", wraps=shapes.read) as read:
        build_model(config, Loader(shapes, META, torch.bfloat16, lambda _: None), Group(), reference, _SETTINGS)
    asked = [call.args for call in read.call_args_list]
    for layer in {layer_of(name) for name, *_ in asked}:
        tensors: dict[str, torch.Tensor] = {}
        for name, *others in (each for each in asked if layer_of(each[0]) == layer):
            for suffix, like in zip(("", "_scale_inv"), shapes.read(name, *others), strict=True):
                tensors |= {} if like is None else {name + suffix: torch.ones(like.shape, dtype=like.dtype)}
        save_file(tensors, folder / f"{layer}.safetensors")
    os.sync()
    return list(folder.glob("*.safetensors"))


def load(folder: Path) -> None:
    def rank(index: int) -> None:
        torch.set_num_threads(1)
        Worker(_SETTINGS, read_config(folder), "decode", index, torch.device("cpu"), lambda _: None).load(folder)

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(index,)) for index in range(4)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    if any(each.exitcode for each in ranks):
        raise RuntimeError("a rank failed")


def read_through(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        buffer = bytearray(2**23)
        while file.readinto(buffer):
            pass


def measure(folder: Path, repeats: int) -> None:
    paths = write(folder)

    def rate(run: Callable[[], object], is_cold: bool = True) -> float:
        for path in paths * is_cold:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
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
