"""What this process's machine can give to procs: cores, memory and GPUs, within its cgroup."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mesh_api.v1.allocation_pb2 import Capacity
from mesh_server.devices.visible import visible_gpus

_NO_LIMIT = 1 << 60
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", rb"^(?:in)?active_file (\d+)"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", rb"^total_\w*active_file (\d+)"),
)


class Cgroup:
    """The limits of this process's control group and of its parents, in cgroup v1 or v2."""

    def __init__(
        self, root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
    ) -> None:
        self._root = root
        self._paths: dict[str, str] = {}
        """The group's path for each v1 controller, and under "" for v2."""
        for line in os.fsdecode(_read(membership)).splitlines():
            _, controllers, path = line.split(":", 2)
            self._paths |= dict.fromkeys(controllers.split(","), path)

    def cpu_quotas(self) -> list[float]:
        """Return each quota that applies, in cores."""
        pairs = [_read(folder / "cpu.max").split() for folder in self._folders("")]
        for folder in self._folders("cpu"):
            pairs.append([_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
        limited = (pair for pair in pairs if pair and pair[0].isdigit())  # Not "max" or "-1".
        return [int(quota) / int(period) for quota, period in limited]

    def memory_limits(self) -> list[int]:
        """Return each limit that applies, in bytes."""
        limits = [_read(folder / "memory.max") for folder in self._folders("")]
        limits += [_read(folder / "memory.limit_in_bytes") for folder in self._folders("memory")]
        return [int(limit) for limit in limits if limit.isdigit()]

    def memory_left(self) -> list[int]:
        """Return how many bytes each limit has left, with the cache of files counted as free."""
        left = []
        for limit, usage, stat, cache in self._limited:
            cached = re.findall(cache, _read(stat), re.MULTILINE)
            left.append(max(0, limit - int(_read(usage) or 0) + sum(map(int, cached))))
        return left

    @functools.cached_property
    def _limited(self) -> list[tuple[int, Path, Path, bytes]]:
        """Each limit, the files that say how much of it is used, and the pattern of the cache."""
        return [
            (int(limit), folder / usage_file, folder / "memory.stat", cache)
            for controller, limit_file, usage_file, cache in _MEMORY_FILES
            for folder in self._folders(controller)
            if (limit := _read(folder / limit_file)).isdigit() and int(limit) < _NO_LIMIT
        ]

    def _folders(self, controller: str) -> Iterator[Path]:
        """Yield the group's folder and its parents. A container may see only the topmost."""
        group = Path(self._paths.get(controller, "/").lstrip("/"))
        return (self._root / controller / each for each in (group, *group.parents))


def usable_cores() -> int:
    """Return how many threads can run at once without being throttled. It is at least 1."""
    return max(1, int(min([len(os.sched_getaffinity(0)), *Cgroup().cpu_quotas()])))


def measure_capacity() -> Capacity:
    """Return this host's cores, memory and GPUs."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min([installed, *Cgroup().memory_limits()])
    return Capacity(cores=usable_cores(), memory_bytes=memory, gpus=visible_gpus())


def _read(file: Path) -> bytes:
    with contextlib.suppress(OSError):
        return file.read_bytes().strip()
    return b""
