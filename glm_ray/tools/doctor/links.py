"""All-reduce and the KV transfer, through the server's own code: between all GPUs, or else between two processes."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import msgspec
import torch
import torch.distributed as dist

from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.kv_transfer import PageSource, Pull
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.models.interface import PagedCacheSpec
from glm_ray.tools.doctor.findings import Doubt, run_check
from glm_ray.worker import gpu_device

_TIMEOUT_S = 120.0
_HOST = "127.0.0.1"  # all of the doctor's ranks are on one host
_PAGES, _PAGE_TOKENS = 64, 16
DIRECT_BYTES_PER_S = 3e9  # PCIe gives several times this, and TCP far less
_ADVICE = {
    "all-reduce": "Run with NCCL_DEBUG=INFO, and look at `nvidia-smi topo -m`. On PCIe, ACS or the IOMMU may block "
    "traffic between GPUs: try NCCL_P2P_DISABLE=1. A container needs a large /dev/shm; "
    "a host with several networks may need NCCL_SOCKET_IFNAME, or GLOO_SOCKET_IFNAME on the CPU.",
    "KV transfer": "Run with UCX_LOG_LEVEL=info. UCX_TLS, if it is set, needs cuda_ipc and cuda_copy, and PyTorch's "
    "expandable_segments must be off. Until it passes, use mode: colocated.",
}


def message_bytes(device: torch.device) -> int:
    return 128 << 20 if device.type == "cuda" else 16 << 20


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    times_s = []
    for _ in range(4):
        started_s = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times_s.append((time.perf_counter() - started_s) / repeats)
    return min(times_s)


def _warn_if_slow(text: str, bytes_per_s: float, device: torch.device) -> str:
    if device.type == "cuda" and torch.cuda.device_count() > 1 and bytes_per_s < DIRECT_BYTES_PER_S:
        raise Doubt(f"{text}, which is too slow for a direct link")
    return text


def _store(path: str) -> dist.Store:
    store = dist.FileStore(path)
    store.set_timeout(timedelta(seconds=_TIMEOUT_S))
    return store


def _leave_together(store: dist.Store, rank: int, ranks: int) -> None:
    """Waits for all ranks, since another may still be reading this one's memory."""
    store.set(f"done {rank}", "")
    store.wait([f"done {other}" for other in range(ranks)])


def _all_reduce(rank: int, ranks: int, folder: str, device: torch.device) -> str:
    if device.type == "cuda" and ranks > torch.cuda.device_count():
        gpu_device.share_gpu_between_ranks(rank)
    group = Group(rank, ranks)
    group.connect(f"{folder}/all-reduce", device, _TIMEOUT_S)
    group.join()
    size_bytes = message_bytes(device)
    pattern = torch.arange(size_bytes // 4, device=device).remainder(251).float()
    if not torch.equal(group.all_reduce(pattern * (rank + 1)), pattern * (ranks * (ranks + 1) // 2)):
        raise RuntimeError(f"rank {rank} got a wrong sum")
    large, small = torch.zeros_like(pattern), torch.zeros(4096, device=device)
    bytes_per_s = size_bytes / best_seconds(partial(group.all_reduce, large), device)
    small_s = best_seconds(partial(group.all_reduce, small), device, repeats=20)
    _leave_together(_store(f"{folder}/reduced"), rank, ranks)
    text = (
        f"{ranks} ranks: {size_bytes >> 20} MiB at {bytes_per_s / 1e9:.3g} GB/s, and 16 KiB in {small_s * 1e6:,.0f} µs"
    )
    return _warn_if_slow(text, bytes_per_s, device)


class NumberedPages:
    """A KV pool whose first pages hold numbers of its own. A peer's are read into the pages after them."""

    def __init__(self, number: int, host: str, device: torch.device, pool_bytes: int = 0) -> None:
        from glm_ray.kv_transfer.nixl_transport import PageReader, PageServer

        self.size_bytes, self._device = message_bytes(device), device
        spec = PagedCacheSpec("bytes", (self.size_bytes // _PAGES // _PAGE_TOKENS,), torch.uint8)
        num_pages = max(2, pool_bytes // self.size_bytes) * _PAGES
        limits = Limits(_PAGE_TOKENS, num_pages, max_model_len=1, max_prefill_tokens=1, max_num_seqs=1)
        cache = KVCacheTensors([spec], limits, device)
        self._pages = cache.regions[0].memory
        self._numbers = torch.arange(1, _PAGES + 1, dtype=torch.uint8, device=device)[:, None]
        self._pages.zero_()[:_PAGES] = self._numbers + number
        self._pages[0].max().item()  # waits for the GPU
        self._server, self._reader = PageServer(cache, "doctor", host), PageReader(cache, "doctor", host)

    def source(self) -> bytes:
        return msgspec.json.encode(self._server.source)

    def measure(self, encoded_source: bytes, peer_number: int) -> float:
        """The bytes per second at which it reads that peer's pages."""
        source = msgspec.json.decode(encoded_source, type=PageSource)

        def read() -> None:
            pull = Pull("doctor", source, list(range(_PAGES)), list(range(_PAGES, 2 * _PAGES)))
            handle = self._reader.start_read(pull)
            while not self._reader.is_done(handle):
                time.sleep(0)

        read()
        self._reader.forget(source.agent_name)  # UCX keeps its very first mapping, which would hide later ones' cost
        bytes_per_s = self.size_bytes / best_seconds(read, self._device)
        if not (self._pages[_PAGES : 2 * _PAGES] == self._numbers + peer_number).all():
            raise RuntimeError("a read gave wrong bytes")
        return bytes_per_s


def _transfer(rank: int, ranks: int, folder: str, device: torch.device) -> str:
    """On a GPU the pool is as large as a server's, since a read that maps it anew takes longer the larger it is."""
    pages = NumberedPages(rank, _HOST, device, torch.cuda.mem_get_info()[0] // 4 if device.type == "cuda" else 0)
    store, peer = _store(f"{folder}/transfer"), (rank + 1) % ranks
    store.set(f"source {rank}", pages.source().decode())
    bytes_per_s = pages.measure(store.get(f"source {peer}"), peer)
    _leave_together(store, rank, ranks)
    text = f"rank {peer} to {rank}: {pages.size_bytes >> 20} MiB at {bytes_per_s / 1e9:.3g} GB/s"
    return _warn_if_slow(text, bytes_per_s, device)


def check_link(name: str, rank: int, ranks: int, folder: str) -> None:
    def check() -> str:
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
        run = _all_reduce if name == "all-reduce" else _transfer
        return run(rank, ranks, folder, device)

    run_check(name, _ADVICE[name], check)
