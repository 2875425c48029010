"""How fast ranks load a checkpoint, beside the disk's and the link's own speed: python -m benchmarks.loading FOLDER

It writes layers of GLM-5.2's widths into a new folder there, 8 GB by default, and removes them afterwards. The ranks
are processes that share the first GPU, or without one load into the host's memory. A rate is the checkpoint's size over
the time until the last rank has its weights. Starting the processes, setting up CUDA and compiling are left out.
"""

import argparse
import errno
import json
import mmap
import multiprocessing
import os
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal
from unittest.mock import patch

import torch

from benchmarks import report
from benchmarks.slices import QUANTISATION_CONFIGS, SLICES
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.integers import round_up
from glm_ray.kernels import reference
from glm_ray.models.families import build_model
from glm_ray.models.interface import RankContext
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Shapes
from glm_ray.models.loader.stage_tensors import layer_of
from glm_ray.models.loader.stored import SAFETENSORS_DTYPES, Shape
from glm_ray.worker.profile_run import META
from glm_ray.worker.worker import Worker

_CONFIG = SLICES["glm-5.2-rank"] | {"num_attention_heads": 64, "moe_intermediate_size": 2048, "vocab_size": 8192}
_CONFIG |= {"first_k_dense_replace": 0}
_PIECE_BYTES = 8 * 2**20
_READING_THREADS = 16
_LINK_BYTES = 256 * 2**20

_workers: list[Worker] = []  # in a rank's process, the one that is about to load or has just loaded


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


def write(folder: Path, settings: Settings) -> list[Path]:
    """A file for each layer of the folder's config.json, and one for the rest."""
    config = read_config(folder)
    tensors_by_layer: defaultdict[int | None, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, shape in weight_shapes(config, settings).items():
        tensors_by_layer[layer_of(name)] |= Shapes(config).empty(name, shape)
    for layer, tensors in tensors_by_layer.items():
        _write_random(folder / f"{layer}.safetensors", tensors)
    return sorted(folder.glob("*.safetensors"))


def _write_random(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    """In the order that safetensors gives them, but a piece at a time. No disk can compress the bytes."""
    entries, data_bytes = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        offsets = [data_bytes, data_bytes := data_bytes + tensor.nbytes]
        entries[name] = {"dtype": SAFETENSORS_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header = header.ljust(round_up(len(header), 8))
    noise = memoryview(random.randbytes(2 * _PIECE_BYTES))
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for offset in range(0, data_bytes, _PIECE_BYTES):
            file.write(noise[random.randrange(_PIECE_BYTES) :][: min(_PIECE_BYTES, data_bytes - offset)])
        file.flush()
        os.fsync(file.fileno())


def _device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _prepare_rank(folder: Path, settings: Settings, rank: int) -> None:
    """It has a power gate that is always open, as a replica's rank has."""
    torch.set_num_threads(1)
    _workers[:] = [Worker(settings, read_config(folder), "decode", rank, _device(), lambda _: None, lambda: None)]
    if torch.cuda.is_available():
        torch.cuda.empty_cache()  # each load pays for its memory
        torch.cuda.synchronize()


def _load_rank(folder: Path) -> None:
    [worker] = _workers
    with patch.object(worker, "_on_gpu", False):  # so it neither compiles kernels nor tries them
        worker.load(folder)
    if torch.cuda.is_available():
        torch.cuda.synchronize()


@contextmanager
def _processes(count: int) -> Iterator[list[ProcessPoolExecutor]]:
    with ExitStack() as stack:
        yield [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in range(count)]


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(paths: list[Path], flags: int) -> None:
    """Threads read pieces in the files' order, and drop them."""
    pieces = iter([(path, offset) for path in paths for offset in range(0, path.stat().st_size, _PIECE_BYTES)])

    def read(_: int) -> None:
        with mmap.mmap(-1, _PIECE_BYTES, mmap.MAP_PRIVATE) as buffer:  # aligned, as O_DIRECT needs
            for path, offset in pieces:
                with open(os.open(path, os.O_RDONLY | flags), "rb", buffering=0) as file:
                    os.preadv(file.fileno(), [buffer], offset)

    with ThreadPoolExecutor(_READING_THREADS) as threads:
        list(threads.map(read, range(_READING_THREADS)))


def _allows_direct_reads(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def rate(size_bytes: int, run: Callable[[], object]) -> float:
    """In GB/s."""
    started_s = time.perf_counter()
    run()
    return size_bytes / (time.perf_counter() - started_s) / 1e9


def _link_rate() -> float:
    pinned = torch.zeros(_LINK_BYTES, dtype=torch.uint8, pin_memory=True)
    on_gpu = pinned.cuda()
    return rate(4 * _LINK_BYTES, lambda: [on_gpu.copy_(pinned) for _ in range(4)])


def measure(folder: Path, settings: Settings, repeats: int) -> None:
    paths = write(folder, settings)
    size_bytes = sum(path.stat().st_size for path in paths)

    def disk_rate(flags: int) -> float:
        drop_from_page_cache(paths)
        return rate(size_bytes, partial(read_through, paths, flags))

    def loading_rate(is_cold: bool) -> float:
        for prepared in [process.submit(_prepare_rank, folder, settings, rank) for rank, process in enumerate(ranks)]:
            prepared.result()
        if is_cold:
            drop_from_page_cache(paths)
        return rate(size_bytes, lambda: [load.result() for load in [rank.submit(_load_rank, folder) for rank in ranks]])

    disk = {"the disk, through the page cache": partial(disk_rate, 0)}
    if _allows_direct_reads(paths[0]):
        disk["the disk, with O_DIRECT"] = partial(disk_rate, os.O_DIRECT)
    link = {"the link, from pinned memory": _link_rate} if torch.cuda.is_available() else {}
    loads = {"loading, cold": partial(loading_rate, True), "loading, page-cached": partial(loading_rate, False)}
    rates = defaultdict(list)
    with _processes(settings.tensor_parallel_size) as ranks:
        loading_rate(is_cold=False)  # CUDA loads each of torch's kernels at its first launch
        for _ in range(repeats):
            for name, run in (disk | link | loads).items():
                rates[name].append(run())

    device_name = torch.cuda.get_device_name() if link else "the host's memory"
    report.heading(f"{size_bytes / 1e9:.1f} GB, {len(ranks)} ranks, into {device_name}", "GB/s")
    for name, samples in rates.items():
        report.row(name, samples)
    medians = {name: median(samples) for name, samples in rates.items()}
    ceiling = min([max(disk, key=medians.__getitem__), *link], key=medians.__getitem__)
    print(f"\nCold loading reaches {medians['loading, cold'] / medians[ceiling]:.0%} of the ceiling: {ceiling}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=6, choices=range(1, _CONFIG["num_hidden_layers"] + 1))
    parser.add_argument("--experts", type=int, default=32, help="in each layer; 38 MB each in FP8")
    parser.add_argument("--quantisation", choices=[*QUANTISATION_CONFIGS, "none"], default="block")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    config = _CONFIG | {"num_hidden_layers": arguments.layers, "n_routed_experts": arguments.experts}
    config["quantization_config"] = QUANTISATION_CONFIGS.get(arguments.quantisation)
    device: Literal["cuda", "cpu"] = "cuda" if torch.cuda.is_available() else "cpu"
    settings = Settings(model="loading", device=device, dtype="bfloat16", tensor_parallel_size=arguments.ranks)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        (Path(scratch) / "config.json").write_text(json.dumps(config))
        measure(Path(scratch), settings, arguments.repeats)


if __name__ == "__main__":
    main()
