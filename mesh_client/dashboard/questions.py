"""The questions that the served page asks. Each method blocks, and any thread may call it."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from mesh_api.v1.history_pb2 import JOB_OUTCOME_RUNNING, RecordedJob
from mesh_api.v1.inspection_pb2 import GetStacksRequest
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client.dashboard import output, overview, ranks, timeline
from mesh_client.dashboard.recording import Recording
from mesh_server.history.reader import History, list_jobs

OpenChannel = Callable[[str], grpc.Channel]
"""Opens a channel to the coordinator of the job with this id, or raises `LookupError`."""

_JOBS_IN_MEMORY = 4
_STACK_SECONDS = 10.0


def default_job(jobs: Sequence[RecordedJob]) -> str | None:
    """Return the id of the first job that is running, or else of the first of all."""
    return min(jobs, key=lambda job: job.outcome != JOB_OUTCOME_RUNNING).id if jobs else None


class Questions:
    """Answers as JSON values. Raises `LookupError` for a job, mesh or rank that is not there."""

    def __init__(self, chosen: str | None, open_channel: OpenChannel) -> None:
        self._chosen = chosen
        self._open_channel = open_channel
        self._lock = threading.Lock()
        self._recording = functools.lru_cache(_JOBS_IN_MEMORY)(lambda id: Recording(History.of(id)))

    def jobs(self) -> dict[str, Any]:
        """Return the user's jobs, and the one to show at first."""
        jobs = list_jobs()
        chosen = self._chosen or default_job(jobs)
        return {"chosen": chosen, "jobs": list(map(overview.summary, jobs))}

    def overview(self, job: str) -> dict[str, Any]:
        """Return a job as it is now. The next two answers are as of this one."""
        History.of(job)  # It may have been deleted since it was read.
        with self._lock:
            recording = self._recording(job)
            recording.refresh()
            return overview.overview(recording)

    def timeline(self, job: str, span: str) -> dict[str, Any]:
        """Return a job's calls over one of `timeline.SPANS`."""
        if span not in timeline.SPANS:
            raise ValueError(f"the span {span!r} is none of {', '.join(timeline.SPANS)}")
        with self._lock:
            return timeline.timeline(self._recording(job), span)

    def rank(self, job: str, mesh: int, rank: int) -> dict[str, Any]:
        """Return the details of one rank of a proc mesh."""
        with self._lock:
            return ranks.details(self._recording(job), mesh, rank)

    def output(
        self, job: str, limit: int, search: str, meshes: list[int], ranks: list[int]
    ) -> dict[str, Any]:
        """Return the latest lines that match."""
        return output.latest_lines(History.of(job), limit, search, meshes, ranks)

    def stacks(self, job: str, mesh: int, rank: int) -> list[dict[str, Any]]:
        """Ask a running job where each thread of one rank is now, as `mesh stacks` does."""
        with self._open_channel(job) as channel:
            request = GetStacksRequest(mesh=str(mesh))
            groups = InspectionStub(channel).GetStacks(request, timeout=_STACK_SECONDS).groups
        with self._lock:
            recording = self._recording(job)
            shapes = recording.shapes
        return [
            {
                "name": "outside actors" if group.of_procs else group.name,
                "time": time.time(),
                "note": group.detail or ranks.state_word(group.state),
                "frames": ranks.frames(recording, group.frames),
            }
            for group in groups
            if group.mesh in shapes
            and any(shapes[group.mesh].ndslice[place.rank] == rank for place in group.ranks)
        ]
