"""What the worst requests cost a bystander, with no GPU: python -m benchmarks.isolation FOLDER [FOLDER ...]

The folders supply a checkpoint's tokenizer.json and chat template; of each file, the last folder's is used. The real
application runs on a private Ray cluster, with a stand-in for the GPU. One stream runs and /health is polled
throughout, while another process sends each load. A load that passes the cap on memory or time ends the run.
"""

import argparse
import asyncio
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.cluster import PORT, private_cluster
from benchmarks.loads import LOADS, QUEUE, SLOTS, send
from benchmarks.tiny_model import write_config
from glm_ray.api.tokenization.tokenizer import Tokenizer
from glm_ray.tools.bench.server import Server

_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_MAX_BYTES, _MAX_S = 2 * 2**30, 60  # of the ingress or the proxy, and of one load


@dataclass
class Worst:
    gap_s: float = 0.0
    health_s: float = 0.0
    ingress_bytes: int = 0
    proxy_bytes: int = 0


class Bystander:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.worst, self._http = Worst(), http

    async def keep_streaming(self) -> None:
        """Its priority lets it start anew even while the queue is full."""
        body = {"prompt": [1], "max_tokens": 10**5, "stream": True, "ignore_eos": True, "return_token_ids": True}
        while True:
            async with self._http.post("/v1/completions", json=body | {"priority": -1}) as response:
                last_s = time.monotonic()
                async for _ in response.content.iter_any():
                    now_s = time.monotonic()
                    self.worst.gap_s = max(self.worst.gap_s, now_s - last_s)
                    last_s = now_s

    async def keep_probing(self) -> None:
        while True:
            started_s = time.monotonic()
            async with self._http.get("/health"):
                self.worst.health_s = max(self.worst.health_s, time.monotonic() - started_s)
            await asyncio.sleep(0.1)

    async def keep_measuring_memory(self) -> None:
        ingress, proxy = _process(lambda title: title.endswith(":Ingress")), _process(lambda title: "Proxy" in title)
        while max(self.worst.ingress_bytes, self.worst.proxy_bytes) < _MAX_BYTES:
            self.worst.ingress_bytes = max(self.worst.ingress_bytes, ingress.memory_info().rss)
            self.worst.proxy_bytes = max(self.worst.proxy_bytes, proxy.memory_info().rss)
            await asyncio.sleep(0.02)
        raise MemoryError(f"Past the cap of {_MAX_BYTES // 2**30} GiB: {self.worst}")


def _process(is_title: Callable[[str], bool]) -> psutil.Process:
    """Ray titles an actor's process with its class, and while a method runs, with a dot and that method's name."""
    children = (child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE)
    return next(child for child in children if is_title("".join(child.cmdline()[:1]).partition(".")[0].strip()))


async def measure(names: list[str], sender: ProcessPoolExecutor) -> None:
    async with Server(f"127.0.0.1:{PORT}") as server:
        await server.wait_until_ready(60)
    http = aiohttp.ClientSession(f"http://127.0.0.1:{PORT}", raise_for_status=True)
    async with http, asyncio.TaskGroup() as group:
        bystander = Bystander(http)
        watches = (bystander.keep_streaming(), bystander.keep_probing(), bystander.keep_measuring_memory())
        tasks = list(map(group.create_task, watches))
        await asyncio.sleep(2)
        print("| Load | Answers, and the slowest | Longest gap | Slowest `/health` | Ingress | Proxy |")
        print("|---|---|---|---|---|---|")
        for name in names:
            bystander.worst = worst = Worst()
            answers = await asyncio.wait_for(asyncio.wrap_future(sender.submit(send, name)), _MAX_S)
            await asyncio.sleep(1)  # what a load leaves behind is its cost too
            memory = f"{worst.ingress_bytes / 2**20:,.0f} MiB | {worst.proxy_bytes / 2**20:,.0f} MiB"
            print(f"| {name} | {answers} | {worst.gap_s:.2f} s | {worst.health_s:.2f} s | {memory} |", flush=True)
        for task in tasks:
            task.cancel()


def main(folders: list[Path], only: str) -> None:
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with (
        tempfile.TemporaryDirectory() as model,
        ProcessPoolExecutor(1, get_context("spawn")) as sender,
        private_cluster() as deploy,
    ):
        for path in (folder / name for folder in folders for name in _FILES if (folder / name).exists()):
            shutil.copyfile(path, Path(model, path.name))
        vocab_size = Tokenizer.read(Path(model)).backend.get_vocab_size()
        write_config(Path(model), vocab_size, max_position_embeddings=2**17)
        args: dict[str, Any] = {"model": model, "served_model_name": "stand-in", "load_format": "dummy"}
        args |= {"device": "cpu", "tensor_parallel_size": 1, "mode": "colocated", "prefix_cache": False}
        args |= {"max_num_seqs": SLOTS, "max_total_tokens": 2**18, "max_prefill_tokens": 2048}
        deploy(
            "benchmarks.stand_in:build", args, [{"name": "Admission", "user_config": {"max_queued_requests": QUEUE}}]
        )
        asyncio.run(measure([name for name in LOADS if only in name], sender))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--only", default="", help="the loads whose names hold this")
    main(**vars(parser.parse_args()))
