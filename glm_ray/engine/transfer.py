"""Moves pages and recurrent state over NIXL, from another rank's memory straight into this one's."""

import logging
import os
import time
import uuid
from typing import Any, NamedTuple

import nixl
import numpy as np
import torch

from glm_ray.engine.cache import Cache
from glm_ray.messages import Forget, PageSource, Pull, Pulled
from glm_ray.transport import Endpoint

_POLL_PERIOD_S = 0.0002
_IDLE_WAKE_US = 100_000
_UCX_DEFAULTS = {
    # Left to itself, UCX may read between two processes of one host over TCP, thousands of times slower.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # Its cache would keep a dead prefill rank's pool allocated, leaving no room for the replacement.
    "UCX_CUDA_IPC_CACHE": "n",
}


def merged_runs(remote_pages: list[int], local_pages: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """First remote page, first local page and length of each run that is consecutive on both sides."""
    remote, local = np.array(remote_pages, np.int64), np.array(local_pages, np.int64)
    firsts = np.flatnonzero((np.diff(remote, prepend=-2) != 1) | (np.diff(local, prepend=-2) != 1))
    return remote[firsts], local[firsts], np.diff(firsts, append=len(remote))


def _new_agent(name: str) -> Any:
    logging.getLogger("nixl").setLevel(logging.WARNING)
    if torch.cuda.is_available():  # elsewhere UCX warns that they are unused
        for key, value in _UCX_DEFAULTS.items():
            os.environ.setdefault(key, value)
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    # The Python wrapper fixes the progress thread's delay at 0, which spins a whole core per shard.
    # With a delay the thread sleeps in poll(), and network events still wake it at once.
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _IDLE_WAKE_US
    agent.agent = nixl.nixlAgent(name, config)
    agent.create_backend("UCX")
    return agent


class PagePort:
    """One rank's cache, registered with NIXL. For one thread."""

    def __init__(self, cache: Cache, layout: str) -> None:
        self.cache, self.device = cache, cache.pages.device
        self._agent = _new_agent(f"glm-ray-{uuid.uuid4().hex}")
        self._agent.register_memory([memory for memory in (cache.pages, cache.states) if memory.numel()])
        self._peers: set[str] = set()
        self.source = PageSource(
            layout,
            self._agent.name,
            self._agent.get_agent_metadata(),
            cache.pages.data_ptr(),
            self.device.index or 0,
            cache.states.data_ptr() if cache.states.numel() else None,
            cache.same_pages_on_all_ranks,
        )

    def start_read(self, pull: Pull) -> Any:
        source = pull.source
        if source.layout != self.source.layout:
            raise ValueError("the replicas differ in model, dtype, kv_cache_dtype, tensor_parallel_size or page_size")
        if source.agent_name not in self._peers:
            self._agent.add_remote_agent(source.agent_metadata)
            self._peers.add(source.agent_name)
        remote, local, lengths = merged_runs(pull.remote_pages, pull.local_pages)
        remote_slot, local_slot = pull.slots or (None, None)
        handle = self._agent.initialize_xfer(
            "READ",
            self._spans(self.source, local, lengths, local_slot),
            self._spans(source, remote, lengths, remote_slot),
            source.agent_name,
        )
        self._agent.transfer(handle)
        return handle

    def is_done(self, handle: Any) -> bool:
        state = self._agent.check_xfer_state(handle)
        if state == "ERR":
            raise OSError("NIXL reported an error")
        if state == "DONE":
            handle.release()
        return state == "DONE"

    def forget(self, agent_name: str) -> None:
        if agent_name in self._peers:
            self._peers.remove(agent_name)
            if self._agent.check_remote_metadata(agent_name):  # NIXL drops a peer by itself after an error
                self._agent.remove_remote_agent(agent_name)

    def _spans(self, pool: PageSource, first_pages: np.ndarray, lengths: np.ndarray, slot: int | None) -> Any:
        page_bytes, state_bytes = self.cache.pages.shape[1], self.cache.states.shape[1]
        starts, sizes = pool.base_address + first_pages * page_bytes, lengths * page_bytes
        if slot is not None and pool.state_address is not None:
            starts, sizes = np.append(starts, pool.state_address + slot * state_bytes), np.append(sizes, state_bytes)
        spans = np.stack([starts, sizes, np.full_like(sizes, pool.device_index)], 1).astype(np.uint64)
        return self._agent.get_xfer_descs(spans, "VRAM" if self.device.type == "cuda" else "DRAM")


class _Read(NamedTuple):
    pull: Pull
    leader: str
    handle: Any
    deadline_s: float


class Mover:
    """A decode rank's transfer thread. It answers each Pull with one Pulled, and never delays a step."""

    def __init__(self, port: PagePort, endpoint: Endpoint, timeout_s: float) -> None:
        self._port, self._endpoint, self._timeout_s = port, endpoint, timeout_s
        self._reads: list[_Read] = []
        self._forgotten: set[str] = set()

    def run(self) -> None:
        if self._port.device.type == "cuda":
            torch.cuda.set_device(self._port.device)
        while True:
            for leader, message in self._endpoint.receive(0) if self._reads else self._endpoint.receive():
                if isinstance(message, Pull):
                    self._start(leader, message)
                elif isinstance(message, Forget):
                    self._forgotten.add(message.agent_name)
            self._reads = [read for read in self._reads if not self._settle(read)]
            for agent_name in self._forgotten - {read.pull.source.agent_name for read in self._reads}:
                self._forgotten.remove(agent_name)
                self._port.forget(agent_name)
            self._endpoint.flush()
            if self._reads:
                time.sleep(_POLL_PERIOD_S)

    def _start(self, leader: str, pull: Pull) -> None:
        try:
            self._reads.append(_Read(pull, leader, self._port.start_read(pull), time.monotonic() + self._timeout_s))
        except Exception as error:  # NIXL's errors share no base class
            self._fail(leader, pull, error)

    def _settle(self, read: _Read) -> bool:
        try:
            done = self._port.is_done(read.handle)
        except Exception as error:
            self._fail(read.leader, read.pull, error)
            return True
        if done:
            self._endpoint.send(read.leader, Pulled(read.pull.request_id, None))
        elif time.monotonic() > read.deadline_s:
            # It might still write at any time, so its pages could never be used again.
            raise TimeoutError(f"a KV transfer neither finished nor failed in {self._timeout_s:g} s")
        return done

    def _fail(self, leader: str, pull: Pull, error: Exception) -> None:
        self._forgotten.add(pull.source.agent_name)  # so that the next pull connects afresh
        self._endpoint.send(leader, Pulled(pull.request_id, str(error)))
