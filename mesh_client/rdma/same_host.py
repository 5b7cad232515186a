"""Copies between this process and a buffer of its host, by the kernel, with no help from anyone."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from mesh_client.rdma.deadline import Deadline
from mesh_client.rdma.remote_buffer import Copy
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk.layout import Layout
from mesh_server.transport.bulk.registrations import Registration

_STEP = 8 * MIB  # How much is copied between checks for the deadline and for a drop.
_MIN_SHARED_COPY = 32 * MIB


def copy_directly(job_dir: JobDirectory, copy: Copy, deadline: Deadline) -> bool:
    """Return False if the kernel refuses. A second thread shares a long copy."""
    spans = iter(list(copy.spans(_STEP)))
    if copy.size < _MIN_SHARED_COPY or len(os.sched_getaffinity(0)) < 2:
        return _copy_spans(job_dir, copy, spans, deadline)
    with ThreadPoolExecutor(1, "mesh-transfer") as pool:
        helper = pool.submit(_copy_spans, job_dir, copy, spans, deadline)
        return _copy_spans(job_dir, copy, spans, deadline) and helper.result()


def _copy_spans(
    job_dir: JobDirectory, copy: Copy, spans: Iterable[tuple[int, int]], deadline: Deadline
) -> bool:
    local, staging = copy.local, memoryview(b"")
    with Registration(job_dir, copy.remote.id) as buffer:
        for offset, size in spans:
            deadline.seconds_left()
            if local.is_direct_in(offset, size):
                if not buffer.copy(offset, local.layout, offset, size, write=copy.write):
                    return False
                continue
            staging = staging[:size] if len(staging) >= size else memoryview(bytearray(size))
            if copy.write:
                local.read(offset, staging)
            if not buffer.copy(offset, Layout.of_view(staging), 0, size, write=copy.write):
                return False
            if not copy.write:
                local.write(offset, staging)
    return True
