"""The processes at the two ends of a KV transfer, and of an all-reduce, between hosts."""

import os
import socket
import struct
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from glm_ray.tools.doctor.links import NumberedPages, best_seconds, message_bytes

_TCP_INFO = struct.Struct("128xQ")  # Linux's tcp_info, as far as tcpi_bytes_received


class Read(NamedTuple):
    bytes_per_s: float
    is_over_tcp: bool
    rdma: str  # the reader's RDMA devices, and the variables that could keep UCX from them


def _tcp_bytes_received() -> int:
    """By this process alone, so a deployment's traffic doesn't count. NIXL doesn't say which transport UCX chose."""
    total_bytes = 0
    for connection in psutil.Process().net_connections("tcp"):
        with suppress(OSError, struct.error), socket.fromfd(connection.fd, connection.family, connection.type) as copy:
            total_bytes += _TCP_INFO.unpack(copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))[0]
    return total_bytes


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError("Ray counts a GPU there, but torch can't use it: run `glm-ray doctor` on that host")
    torch.cuda.set_device(0)  # the only one that it sees
    return torch.device("cuda", 0)


def _interfaces(host: str) -> tuple[str, list[str]]:
    """The interface that has this address, and the RDMA devices."""
    from glm_ray.kv_transfer.nixl_transport import network_devices

    interface, *others = network_devices(host)
    return interface, [name for name in others if name not in psutil.net_if_addrs()]


class TransferEnd:
    def __init__(self, host: str, device: str, number: int) -> None:
        self._host, self._pages = host, NumberedPages(number, host, _device(device))

    def source(self) -> bytes:
        return self._pages.source()

    def read(self, source: bytes, peer_number: int) -> Read:
        bytes_before = _tcp_bytes_received()
        bytes_per_s = self._pages.measure(source, peer_number)
        return Read(bytes_per_s, _tcp_bytes_received() - bytes_before >= self._pages.size_bytes, self._rdma())

    def _rdma(self) -> str:
        if not (devices := _interfaces(self._host)[1]):
            return "no RDMA device"
        variables = [f"{name}={os.environ[name]}" for name in ("UCX_NET_DEVICES", "UCX_TLS") if name in os.environ]
        return f"{', '.join(devices)}, with {' '.join(variables)}"


class AllReduceEnd:
    """With NCCL on a GPU, and gloo on the CPU."""

    def __init__(self, host: str, device: str, timeout_s: float) -> None:
        # A node may name `lo` here, which is enough for a server, since none of its collectives leaves a host.
        interface = _interfaces(host)[0]
        os.environ.update(NCCL_SOCKET_IFNAME=f"={interface}", GLOO_SOCKET_IFNAME=interface, NCCL_RAS_ENABLE="0")
        self._host, self._device, self._timeout = host, _device(device), timedelta(seconds=timeout_s)
        self._store: dist.Store | None = None

    def listen(self) -> int:
        """Makes this end rank 0, and returns its port. Left to itself, the store would listen on all interfaces."""
        listener = socket.create_server(
            (self._host, 0), family=socket.AF_INET6 if ":" in self._host else socket.AF_INET
        )
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self._host, port, is_master=True, timeout=self._timeout, master_listen_fd=listener.detach()
        )
        return port

    def measure(self, first_host: str, port: int) -> float:
        """In bytes per second. The arguments say where rank 0 listens."""
        rank, device = 0 if self._store else 1, self._device
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=self._store or dist.TCPStore(first_host, port, timeout=self._timeout),
            rank=rank,
            world_size=2,
            timeout=self._timeout,
            device_id=device if device.type == "cuda" else None,
        )
        pattern = torch.arange(message_bytes(device) // 4, device=device).remainder(251).float()
        dist.all_reduce(summed := pattern * (rank + 1))
        if not torch.equal(summed, pattern * 3):
            raise RuntimeError("an all-reduce gave a wrong sum")
        return message_bytes(device) / best_seconds(partial(dist.all_reduce, summed.zero_()), device)
