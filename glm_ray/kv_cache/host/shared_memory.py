"""The memory of a stage's host cache. All its ranks map the same, so what several of them hold is in it once.

It is an anonymous file, which needs no room in /dev/shm, and is gone with the last rank however that ends.
"""

import math
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from glm_ray.errors import DeploymentError
from glm_ray.integers import cdiv, round_up
from glm_ray.log import logger
from glm_ray.memory.host import read_host_memory

_BLOCK_BYTES = 2**27  # pinned at once. The driver launches no kernel meanwhile
_RETRY_PERIOD_S = 5.0


@contextmanager
def new_shared_file() -> Iterator[str]:
    """A path by which this user's processes on this host can open an empty file, until the block ends."""
    with open(os.memfd_create("glm-ray-host-cache"), "rb") as file:
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


class SharedPages:
    """One rank's mapping. A thread pins it block by block, while the replica already serves."""

    def __init__(self, path: str, num_pages: int, page_bytes: int, gpu_index: int | None) -> None:
        try:
            self._file = open(path, "r+b")  # noqa: SIM115
            self._file.truncate(num_pages * page_bytes)
            mapping = mmap.mmap(self._file.fileno(), 0)
        except OSError as error:
            raise DeploymentError(f"A shard can't map the host cache: {error}. Set host_cache_gib: 0.") from None
        self.pages = np.frombuffer(mapping, np.uint8).reshape(num_pages, page_bytes)
        self.num_pinned = 0
        self._gpu_index, self._closing = gpu_index, threading.Event()
        self._registered: list[int] = []  # the addresses of blocks
        self._pinner = threading.Thread(target=self._pin_all, name="host cache pinner", daemon=True)
        self._pinner.start()

    def close(self) -> None:
        """No copy may be running."""
        self._closing.set()
        if self._pinner is not threading.current_thread():  # the garbage collector may call this on any thread
            self._pinner.join()
        self._file.close()
        if self._registered:
            from cuda.bindings import runtime

            for address in self._registered:
                runtime.cudaHostUnregister(address)

    def _pin_all(self) -> None:
        num_pages, page_bytes = self.pages.shape
        aligned_pages = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, page_bytes)  # so that no two blocks share the system's
        block_pages = round_up(cdiv(_BLOCK_BYTES, page_bytes), aligned_pages)
        while self.num_pinned < num_pages:
            block = self.pages[self.num_pinned : self.num_pinned + block_pages]
            if not (self._wait_for_room(block.nbytes) and self._pin(block)):
                return
            self.num_pinned += len(block)

    def _wait_for_room(self, size_bytes: int) -> bool:
        """Others may have taken the memory since it was planned. False if it closes first."""
        if not (self._closing.is_set() or self._has_room(size_bytes)):
            self._warn("the host has no more memory to spare. It will grow when there is some")
            while not (self._closing.wait(_RETRY_PERIOD_S) or self._has_room(size_bytes)):
                pass
        return not self._closing.is_set()

    def _has_room(self, size_bytes: int) -> bool:
        """A rank that is further on has had the next block allocated already."""
        allocated_bytes = os.fstat(self._file.fileno()).st_blocks * 512
        new_bytes = self.pages[: self.num_pinned].nbytes + size_bytes - allocated_bytes
        return read_host_memory().spare_bytes >= new_bytes

    def _pin(self, block: np.ndarray) -> bool:
        # The system allocates on first touch, which takes far longer than the driver's part.
        block.ravel()[:: mmap.PAGESIZE].max()
        if self._gpu_index is None:
            return True
        from cuda.bindings import runtime

        runtime.cudaSetDevice(self._gpu_index)
        (failure,) = runtime.cudaHostRegister(block.ctypes.data, block.nbytes, 0)
        if failure:
            self._warn(f"CUDA could pin no more ({failure.name})")
            return False
        self._registered.append(block.ctypes.data)
        return True

    def _warn(self, cause: str) -> None:
        pinned_gib, planned_gib = self.pages[: self.num_pinned].nbytes / 2**30, self.pages.nbytes / 2**30
        logger.warning("The host cache has %.1f of its %.1f GiB (host_cache_gib): %s.", pinned_gib, planned_gib, cause)
