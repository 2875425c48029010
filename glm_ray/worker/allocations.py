"""Counts the bytes that meta tensors, which have shapes but no memory, would take."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")


class _TensorLayout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _cache_key(value: Any) -> Any:
    """All of an operation's argument that the layout of its result can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, tuple | list):
        return tuple(map(_cache_key, value))
    return type(value), value


class Allocations(TorchDispatchMode):
    """Counts the meta tensors that are made under it, for as long as they or their views live."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.workspace_bytes = 0  # the part of `live_bytes` that came from `torch.empty`, and not from other tensors
        self.is_in_exchange = False  # what is made meanwhile is also counted apart, since it has a stream of its own
        self.exchange_live_bytes = self.exchange_peak_bytes = 0
        self._live_storages: dict[int, weakref.ref[Any]] = {}
        self._result_layouts: dict[Any, _TensorLayout] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_copy_to_host = str(kwargs.get("device")) == "cpu" and isinstance(args[0], Tensor) and args[0].is_meta
        if is_copy_to_host:  # torch would refuse, since there are no values to copy
            return torch.empty_like(args[0], device="cpu")
        result = self._call(operation, args, kwargs)
        outputs = result if isinstance(result, tuple | list) else [result]
        for output in outputs:
            if self._has_new_storage(output):
                self._track(output.untyped_storage(), is_workspace=operation is torch.ops.aten.empty.memory_format)
        return result

    def _has_new_storage(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_meta and id(value.untyped_storage()) not in self._live_storages

    def _call(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """torch works many shapes out in Python, slowly. Layers repeat, so each result's layout is remembered."""
        if operation._schema.is_mutable or operation.is_view:
            return operation(*args, **kwargs)
        key = (operation, _cache_key(args), repr(kwargs))
        if layout := self._result_layouts.get(key):
            return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=META)
        result = operation(*args, **kwargs)
        if self._has_new_storage(result):
            self._result_layouts[key] = _TensorLayout(result.shape, result.stride(), result.dtype)
        return result

    def _track(self, storage: torch.UntypedStorage, is_workspace: bool) -> None:
        key, size_bytes, is_in_exchange = id(storage), storage.nbytes(), self.is_in_exchange

        def count(change_bytes: int) -> None:
            self.live_bytes += change_bytes
            if is_workspace:
                self.workspace_bytes += change_bytes
            if is_in_exchange:
                self.exchange_live_bytes += change_bytes
                self.exchange_peak_bytes = max(self.exchange_peak_bytes, self.exchange_live_bytes)
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

        def free(_: object) -> None:
            del self._live_storages[key]
            count(-size_bytes)

        self._live_storages[key] = weakref.ref(storage, free)
        count(size_bytes)
