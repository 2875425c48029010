"""Moves pages and recurrent state over NIXL, from another rank's memory straight into this one's.

A server and a reader are separate NIXL agents. A server needs NIXL's progress thread, which has no CUDA context, and
crashes if it meets a copy that its own agent has started. A reader's only thread is its caller's.
"""

import logging
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import nixl
import numpy as np
import psutil
import torch

from glm_ray.errors import DeploymentError
from glm_ray.ipc.kv_transfer import Lease, PageSource, Pool, Pull, Strip
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.kv_transfer import cuda_ipc
from glm_ray.kv_transfer.staging import Staging

_LEASE_CELLS = 1024  # leases that a reader can check at once
_WORD_BYTES = 8
_IDLE_WAKE_US = 100_000
_RDMA_DEVICES = Path("/sys/class/infiniband")
_CUDA_DEFAULTS = {
    # Left to itself, UCX may read between two processes of one host over TCP, thousands of times slower.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    "UCX_CUDA_IPC_CACHE": "n",  # cuda_ipc.py says why
}


class Runs(NamedTuple):
    """Runs of bytes that are consecutive on both sides, each of which takes only one descriptor."""

    remote_starts: np.ndarray
    local_starts: np.ndarray
    sizes: np.ndarray


def merged_runs(pull: Pull, local_pools: list[Pool]) -> Runs:
    strip = pull.strip or Strip(0, 0, 0, 0, local_pools[0].row_bytes)
    remote = _addresses(pull.source.pools[strip.remote_pool], pull.remote_rows) + strip.remote_offset
    local = _addresses(local_pools[strip.local_pool], pull.local_rows) + strip.local_offset
    starts_run = np.ones(len(remote), np.bool_)
    starts_run[1:] = (np.diff(remote) != strip.size_bytes) | (np.diff(local) != strip.size_bytes)
    firsts = np.flatnonzero(starts_run)
    return Runs(remote[firsts], local[firsts], np.diff(firsts, append=len(remote)) * strip.size_bytes)


def _addresses(pool: Pool, rows: list[int]) -> np.ndarray:
    return pool.address + np.array(rows, np.int64) * pool.row_bytes


def network_devices(host: str) -> list[str]:
    """The interface that has the address `host`, and every RDMA device.

    UCX has no authentication, and would otherwise listen on all interfaces, public ones too.
    """
    interfaces = [
        name.partition(":")[0]
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address.partition("%")[0] == host for address in addresses)
    ]
    if not interfaces:
        raise DeploymentError(
            f"No network interface has this Ray node's address, {host}. Name the one for KV transfers in "
            "UCX_NET_DEVICES."
        )
    return interfaces + sorted(path.name for path in _RDMA_DEVICES.glob("*"))


def _new_agent(pools: list[torch.Tensor], host: str, has_progress_thread: bool) -> Any:
    logging.getLogger("nixl").setLevel(logging.WARNING)
    if "UCX_NET_DEVICES" not in os.environ:
        os.environ["UCX_NET_DEVICES"] = ",".join(network_devices(host))
        os.environ.setdefault("UCX_TCP_BRIDGE_ENABLE", "y")  # that interface may be a bridge
    if torch.cuda.is_available():  # elsewhere UCX warns that they are unused
        for key, value in _CUDA_DEFAULTS.items():
            os.environ.setdefault(key, value)
    name = f"glm-ray-{uuid.uuid4().hex}"
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    # The Python wrapper fixes the progress thread's delay at 0, which spins a whole core per shard.
    # With a delay the thread sleeps in poll(), and network events still wake it at once.
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = has_progress_thread, _IDLE_WAKE_US
    agent.agent = nixl.nixlAgent(name, config)
    agent.create_backend("UCX")
    agent.register_memory([pool for pool in pools if pool.numel()])
    return agent


def _pools(cache: KVCacheTensors, staging: Staging | None) -> list[torch.Tensor]:
    return [*cache.pools, staging.memory[:, None]] if staging else cache.pools


def _describe(pools: list[torch.Tensor]) -> list[Pool]:
    return [Pool(pool.data_ptr(), pool.shape[1]) for pool in pools]


def _register_words(agent: Any, words: np.ndarray) -> Any:
    return agent.register_memory([(words.ctypes.data, words.nbytes, 0, "")], "DRAM")


class PageServer:
    """Lets other ranks read this one's cache, and its leases."""

    def __init__(
        self, cache: KVCacheTensors, kv_format_id: str, host: str, stage: int = 0, staging: Staging | None = None
    ) -> None:
        self.cache, self.leases = cache, np.zeros(cache.spare_slot, np.int64)
        pools = _pools(cache, staging)
        self._agent = agent = _new_agent(pools, host, has_progress_thread=True)
        self.source = PageSource(
            kv_format_id=kv_format_id,
            agent_name=agent.name,
            agent_metadata=agent.get_agent_metadata(),
            pools=_describe(pools),
            sections=cache.sections,
            device_index=cache.states.device.index or 0,
            stage=stage,
            host=host,
            ipc_handles=[cuda_ipc.export(pool) for pool in pools if pool.is_cuda and pool.numel()],
            leases_address=self.leases.ctypes.data,
            # The leases are described apart from the pools, which every reader of a lease would otherwise map.
            leases_metadata=agent.get_partial_agent_metadata(_register_words(agent, self.leases), inc_conn_info=True),
        )


class PageReader:
    """Reads into this rank's cache. For one thread, which must have selected the cache's GPU."""

    def __init__(self, cache: KVCacheTensors, kv_format_id: str, host: str, staging: Staging | None = None) -> None:
        self.cache, self.staging, self.lease_cells = cache, staging, np.zeros(_LEASE_CELLS, np.int64)
        pools = _pools(cache, staging)
        self._kv_format_id, self._host, self._pools = kv_format_id, host, _describe(pools)
        self._agent = _new_agent(pools, host, has_progress_thread=False)
        _register_words(self._agent, self.lease_cells)
        self._metadata: dict[str, set[bytes]] = {}  # by agent: what NIXL has been given
        self._mappings: dict[str, list[Any]] = {}  # by agent: see cuda_ipc.py

    def start_read(self, pull: Pull) -> Any:
        source = pull.source
        if source.kv_format_id != self._kv_format_id:
            raise ValueError(
                "the replicas differ in model, weights, dtype, kv_cache_dtype, page_size or their use of the draft "
                "layer, or the model has DSA and only one of them has GPUs with FP8"
            )
        if source.host == self._host and source.agent_name not in self._mappings:
            held = [cuda_ipc.hold(handle) for handle in source.ipc_handles if handle]
            self._mappings[source.agent_name] = [mapping for mapping in held if mapping is not None]
        runs = merged_runs(pull, self._pools)
        return self._read(
            self._descriptors(runs.local_starts, runs.sizes, self.cache.states.device.index or 0),
            self._descriptors(runs.remote_starts, runs.sizes, source.device_index),
            source.agent_name,
            source.agent_metadata,
        )

    def start_lease_read(self, lease: Lease, cell: int) -> Any:
        holder = lease.holder
        local, remote = self._word(self.lease_cells.ctypes.data, cell), self._word(holder.leases_address, lease.slot)
        return self._read(local, remote, holder.agent_name, holder.leases_metadata)

    def is_done(self, handle: Any) -> bool:
        state = self._agent.check_xfer_state(handle)
        if state == "ERR":
            raise OSError("NIXL reported an error")
        if state == "DONE":
            handle.release()
        return state == "DONE"

    def forget(self, agent_name: str) -> None:
        # NIXL drops a peer by itself after an error.
        if self._metadata.pop(agent_name, None) and self._agent.check_remote_metadata(agent_name):
            self._agent.remove_remote_agent(agent_name)
        for mapping in self._mappings.pop(agent_name, []):
            cuda_ipc.release(mapping)

    def _read(self, local_descriptors: Any, remote_descriptors: Any, agent_name: str, metadata: bytes) -> Any:
        if metadata not in self._metadata.get(agent_name, ()):
            self._agent.add_remote_agent(metadata)
            self._metadata.setdefault(agent_name, set()).add(metadata)
        handle = self._agent.initialize_xfer("READ", local_descriptors, remote_descriptors, agent_name)
        self._agent.transfer(handle)
        return handle

    def _word(self, address: int, index: int) -> Any:
        return self._agent.get_xfer_descs([(address + index * _WORD_BYTES, _WORD_BYTES, 0)], "DRAM")

    def _descriptors(self, starts: np.ndarray, sizes: np.ndarray, device_index: int) -> Any:
        table = np.stack([starts, sizes, np.full_like(sizes, device_index)], 1).astype(np.uint64)
        return self._agent.get_xfer_descs(table, "VRAM" if self.cache.states.is_cuda else "DRAM")
