"""Measures a host's procs for the job's history. It only reads, so no proc can tell. It blocks."""

import contextlib
import functools
import os
import re
import resource
import time
from collections.abc import Collection

from mesh_api.v1.history_pb2 import HostReport, ProcessUsage, TakeSample
from mesh_server.devices.usage import measure_gpus
from mesh_server.host.capacity import Cgroup, usable_cores

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")

_cgroup, _cores = functools.cache(Cgroup), functools.cache(usable_cores)


def measure(request: TakeSample, own_pids: Collection[int]) -> HostReport:
    """Answer a request, but only about `own_pids`."""
    report = HostReport(clock=time.monotonic(), gpus=measure_gpus())
    with contextlib.suppress(OSError):
        report.memory_left_bytes = _memory_left()
    if request.busy_pids and not _may_be_crowded():  # Counting threads is the dearest part.
        del request.busy_pids[:]
    for pid in request.pids:
        if pid in own_pids:
            with contextlib.suppress(OSError, IndexError):  # It has just ended.
                report.processes.append(_usage_of(pid, request))
    for process in report.processes:
        if process.pid in request.silent_pids:
            from mesh_server.host.processes import stats  # It imports psutil.

            process.stacks.extend(stats.read_stacks(process.pid))
    return report


def _usage_of(pid: int, request: TakeSample) -> ProcessUsage:
    name, fields = _stat(f"/proc/{pid}")
    usage = ProcessUsage(
        pid=pid,
        frozen=fields[0] == b"T",
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS,
        memory_bytes=int(fields[21]) * _PAGE,
    )
    held = re.findall(rb"Rss(?:Anon|Shmem):\s+(\d+)", _read(f"/proc/{pid}/status"))
    usage.anonymous_bytes = sum(map(int, held)) * 1024
    with contextlib.suppress(PermissionError):  # It has changed its user.
        if (limit := resource.prlimit(pid, resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            usage.address_space_left_bytes = max(0, limit - int(fields[20]))
    threads = map(int, os.listdir(f"/proc/{pid}/task")) if pid in request.busy_pids else ()
    for thread in set(threads).difference(request.io_threads):
        with contextlib.suppress(OSError, IndexError):
            its_name, its_fields = _stat(f"/proc/{pid}/task/{thread}")
            # The threads of gRPC, gloo and NCCL, which do not compute, have names of their own.
            usage.runnable_threads += its_fields[0] == b"R" and its_name == name
    return usage


def _stat(directory: str) -> tuple[bytes, list[bytes]]:
    """Return the name in a `stat` file, and its fields from the state on. See proc_pid_stat(5)."""
    head, _, rest = _read(f"{directory}/stat").rpartition(b")")
    return head.partition(b"(")[2], rest.split()


def _may_be_crowded() -> bool:
    """Whether the whole machine has more runnable threads than the job has cores, but for this."""
    try:
        return int(_read("/proc/loadavg").split()[3].partition(b"/")[0]) - 1 > _cores()
    except OSError:
        return True


def _memory_left() -> int:
    available = re.findall(rb"MemAvailable: +(\d+)", _read("/proc/meminfo"))
    return min([*(int(each) * 1024 for each in available), *_cgroup().memory_left()], default=0)


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)
