"""How much memory this host has free, or this process's container if that has less."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_RESERVED_FRACTION = 0.1  # Ray starts to kill its workers when less than a twentieth is free


class HostMemory(NamedTuple):
    total_bytes: int
    free_bytes: int  # with the files that the kernel has cached, which it can drop

    @property
    def spare_bytes(self) -> int:
        """What may be pinned now, with no risk of swapping or of a kill."""
        return max(0, self.free_bytes - int(self.total_bytes * _RESERVED_FRACTION))

    @property
    def most_spare_bytes(self) -> int:
        """The same if nothing else were running."""
        return self._replace(free_bytes=self.total_bytes).spare_bytes


class _Controller(NamedTuple):
    """The names under which one version of cgroups keeps its memory controller's figures."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    cached_files: tuple[str, ...]  # in memory.stat


_CONTROLLERS = {  # by what /proc/self/cgroup calls them
    "": _Controller("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": _Controller(
        "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def read_host_memory() -> HostMemory:
    host = psutil.virtual_memory()
    totals, frees = zip(HostMemory(host.total, host.available), *_cgroup_bounds(), strict=True)
    return HostMemory(min(totals), min(frees))


def _cgroup_bounds() -> Iterator[HostMemory]:
    """Of this process's cgroup and of each above it. A container sees only some of them, and not all have a limit."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, name, path = line.split(":", 2)
        if not (controller := _CONTROLLERS.get(name)):
            continue
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller.folder / group for group in (own, *own.parents)):
            for limit in controller.limits:
                with suppress(OSError, ValueError):  # the file is missing, or says "max"
                    limit_bytes = int((folder / limit).read_text())
                    yield HostMemory(limit_bytes, limit_bytes - _used_bytes(folder, controller))


def _used_bytes(folder: Path, controller: _Controller) -> int:
    used_bytes = int((folder / controller.usage).read_text())
    with suppress(OSError):  # a sandbox may keep no statistics
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used_bytes -= sum(int(statistics.get(name, 0)) for name in controller.cached_files)
    return used_bytes
