"""Keeps a peer's KV pool mapped into this process, for as long as that peer lives.

UCX reads from another process of its host through CUDA IPC. With its cache on it never unmaps, so a dead prefill
rank's pool would stay allocated and leave no room for the replacement. With the cache off it maps the whole pool for
every read. The driver counts a process's mappings of one allocation, so while we hold one,
UCX's own mappings cost next to nothing.
"""

import ctypes
from typing import Any

from torch import Tensor

_HANDLE_BYTES = 64  # the bindings give a handle's address, and none of its fields


def export(memory: Tensor) -> bytes:
    """A handle of the allocation that holds `memory`. Empty for one that CUDA IPC can't share, as UCX will find too."""
    from cuda.bindings import driver

    _, base, _ = driver.cuMemGetAddressRange(memory.data_ptr())
    failure, handle = driver.cuIpcGetMemHandle(base)
    return b"" if failure else ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def hold(exported: bytes) -> Any:
    """None if this GPU can't reach that one directly. UCX then takes another way."""
    from cuda.bindings import driver

    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, _HANDLE_BYTES)
    failure, mapping = driver.cuIpcOpenMemHandle(handle, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    return None if failure else mapping


def release(mapping: Any) -> None:
    from cuda.bindings import driver

    driver.cuIpcCloseMemHandle(mapping)
