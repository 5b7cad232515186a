"""A submitted job, as the submitting user finds it again by its id."""

import contextlib
import dataclasses
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import grpc

from debugger.interruptible import read_stream
from mesh_api.v1 import submission_pb2 as api
from mesh_api.v1.common_pb2 import Access
from mesh_api.v1.submission_pb2_grpc import SubmissionStub
from mesh_client.job import saving
from mesh_client.job.polling import Poller, notify
from mesh_client.submit.sites import SITES, LocalSite, Outcome, Site
from mesh_server.model import submission as files
from mesh_server.model.limits import CHUNK
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.grpc.credentials import FILE_NAME

_RECORD_FILE = "submission.json"
_OUTCOME_FILE = "outcome.json"
_ANSWER_SECONDS = 10.0
_POLL_SECONDS = 0.2
_WAIT_SECONDS = 30.0


class State(NamedTuple):
    """What a submitted job is doing."""

    summary: str
    """Worded to follow the job's name, as in "is running"."""
    outcome: Outcome | None = None
    """Set once it has ended."""
    access: Access | None = None
    """Set while its host agent answers."""
    has_coordinator: bool = False
    is_queued: bool = False
    is_ending: bool = False

    @property
    def is_unreachable(self) -> bool:
        """Whether nothing is known of it, as when the network is down."""
        return not (self.outcome or self.access or self.is_queued or self.is_ending)


@dataclasses.dataclass(frozen=True)
class Submission:
    """The record of a submitted job, in the state directory.

    Whoever first finds that the job has ended fetches its output and result into that directory,
    and gives back what it still holds.
    """

    job: str
    command: list[str]
    """The script and its arguments."""
    hosts: str
    """The name of its table in mesh.toml. Empty for this machine."""
    submitted: float
    """When, in seconds since the epoch."""
    run_directory: str
    """Where the script's host keeps its output and result."""
    site: dict[str, Any]
    """Its job's `kind`, saved file's `path` and `viewpoint`, or else a `LocalSite`'s fields."""

    @classmethod
    def find(cls, job: str | None) -> Self | None:
        """Return the submission that has this id, or None if this user has made none."""
        if not (job and re.fullmatch(r"[0-9a-f]{8}", job)):
            return None
        path = directory_of(job) / _RECORD_FILE
        kinds = {"job": str, "command": list, "hosts": str, "submitted": float}
        kinds |= {"run_directory": str, "site": dict}
        try:
            return cls(**files.parse_record(path.read_bytes(), path, kinds))
        except (FileNotFoundError, NotADirectoryError):
            return None

    @classmethod
    def all(cls) -> list[Self]:
        """Return this user's submissions that can be read, oldest first."""
        found = []
        for path in files.submissions_directory().glob(f"*/{_RECORD_FILE}"):
            with contextlib.suppress(ValueError, OSError):
                found.append(cls.find(path.parent.name))
        return sorted(filter(None, found), key=lambda each: each.submitted)

    @property
    def directory(self) -> Path:
        """Holds the record and, until the job has ended, its credentials."""
        return directory_of(self.job)

    def save(self) -> None:
        """Write the record."""
        files.write_record(self.directory / _RECORD_FILE, dataclasses.asdict(self))

    def outcome(self) -> Outcome | None:
        """Return how it has ended, if that has been found out already."""
        path = self.directory / _OUTCOME_FILE
        with contextlib.suppress(FileNotFoundError):
            kinds = {"status": int, "summary": str}
            return Outcome(**files.parse_record(path.read_bytes(), path, kinds))
        return None

    def state(self) -> State:
        """Find out what it is doing. Its scheduler is asked only if its host agent is silent."""
        with self._locked_site() as site:
            if isinstance(site, Outcome):
                return State(site.summary, site)
            problem = "is ending"
            if access := site.access():
                try:
                    return _state_of(self._ask(access, 0), access)
                except grpc.RpcError as error:
                    if not tcp.is_refusal(error.details()):
                        problem = f"cannot be reached at {access.address}: {error.details()}"
            self._require_viewpoint(site)
            try:
                found = site.collect(Path(self.run_directory), self.directory / files.OUTPUT_FILE)
            except ConnectionError as error:
                return State(f"cannot be reached: {error}")
            if isinstance(found, Outcome):
                return self._conclude(site, found)
            is_ending = not found and problem == "is ending"
            return State(found or problem, is_queued=bool(found), is_ending=is_ending)

    def settled_state(self) -> State:
        """Return its `state`, but wait for the few moments in which a job is ending."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        return self.wait_until(lambda state: not state.is_ending or time.monotonic() > deadline)

    def wait_until(self, is_enough: Callable[[State], bool]) -> State:
        """Poll until its state is enough or final. Reasons for a long wait go to stderr."""
        poller = Poller(growth=1.1, longest=10.0, restart_on_progress=True)
        while not ((state := self.state()).outcome or is_enough(state)):
            if state.access is None:
                poller.wait("" if state.is_ending else f"job {self.job} {state.summary}")
                continue
            if sys.stderr.isatty():
                notify(f"job {self.job} {state.summary}; waiting")
            had = state.has_coordinator
            with contextlib.suppress(grpc.RpcError):
                while not (now := self._ask(state.access, _POLL_SECONDS)).has_ended:
                    if now.has_coordinator != had:
                        break
        return state

    def wait(self) -> Outcome:
        """Wait until it has ended, through any outage of the network."""
        while not (state := self.wait_until(lambda state: bool(state.access))).outcome:
            with contextlib.suppress(grpc.RpcError):
                while state.access and not self._ask(state.access, _WAIT_SECONDS).has_ended:
                    pass
        return state.outcome

    def output(self, *, follow: bool) -> Iterator[bytes]:
        """Yield what the script has written, and with `follow` what it writes until it ends."""
        offset = 0
        while True:
            state = self.wait_until(lambda now: bool(now.access) or not (follow or now.is_ending))
            if not state.access:
                break
            with _unless_interrupted(), tcp.blocking_channel(state.access) as channel:
                call = SubmissionStub(channel).ReadOutput(
                    api.ReadOutputRequest(offset=offset, follow=follow),
                    metadata=tcp.metadata(state.access),
                    timeout=_WAIT_SECONDS,  # A connection that has died may never say so.
                )
                for response in read_stream(call):
                    offset += len(response.data)
                    yield response.data
                    if response.is_complete:
                        return
        if state.is_queued:
            notify(f"job {self.job} {state.summary}")
        elif not state.outcome:
            raise ConnectionError(f"job {self.job} {state.summary}")
        path = self.directory / files.OUTPUT_FILE
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            while data := file.read(CHUNK):
                yield data

    def stop(self, grace: float = 0.0) -> Outcome:
        """End it, and wait for that. Its script gets SIGTERM after `grace` seconds."""
        state = self.settled_state()
        if access := state.access:
            request = api.StopScriptRequest(grace_seconds=grace)
            with _unless_interrupted(), tcp.blocking_channel(access) as channel:
                stub, metadata = SubmissionStub(channel), tcp.metadata(access)
                stub.StopScript(request, metadata=metadata, timeout=_ANSWER_SECONDS)
                return self.wait()
        if state.is_queued or not self.settled_state().outcome:
            with self._locked_site() as site:
                if isinstance(site, Site):
                    has_started = site.access() is not None
                    site.cancel()
                    if state.is_queued and not has_started:
                        self._conclude(site, Outcome(1, "was stopped before it had started"))
        return self.wait()

    @contextlib.contextmanager
    def _locked_site(self) -> Iterator[Site | Outcome]:
        """Give the job's outcome or else its site, which no other command releases meanwhile."""
        with saving.locked(self.directory):
            if outcome := self.outcome():
                yield outcome
            elif "kind" in self.site:
                yield SITES[self.site["kind"]].load(Path(self.site["path"]))
            else:
                yield LocalSite(**self.site)

    def _require_viewpoint(self, site: Site) -> None:
        """Keep a machine or cluster that only shares the home from taking the job for lost."""
        there = self.site.get("viewpoint")
        is_elsewhere = there and site.viewpoint() not in (there, "")
        if is_elsewhere and not Path(self.run_directory, files.RESULT_FILE).exists():
            raise LookupError(f"job {self.job} runs on {there}, and can only be reached there")

    def _conclude(self, site: Site, outcome: Outcome) -> State:
        files.write_record(self.directory / _OUTCOME_FILE, outcome._asdict())
        (self.directory / FILE_NAME).unlink(missing_ok=True)
        try:
            site.release(Path(self.run_directory))
        except (OSError, RuntimeError) as error:
            notify(f"job {self.job} has ended, but not all of its hosts could be cleared: {error}")
        return State(outcome.summary, outcome)

    def _ask(self, access: Access, seconds: float) -> api.GetScriptResponse:
        with tcp.blocking_channel(access) as channel:
            return SubmissionStub(channel).GetScript(
                api.GetScriptRequest(wait_seconds=seconds),
                metadata=tcp.metadata(access),
                timeout=seconds + _ANSWER_SECONDS,
            )


def directory_of(job: str) -> Path:
    """Return the directory of a submitted job's record."""
    return files.submissions_directory() / job


@contextlib.contextmanager
def _unless_interrupted() -> Iterator[None]:
    """Hide the error of a call whose connection has broken or timed out, but not a server's own."""
    try:
        yield
    except grpc.RpcError as error:
        if rpc.is_internal_error(error.code(), error.details() or ""):
            raise


def _state_of(script: api.GetScriptResponse, access: Access) -> State:
    if script.has_ended:
        return State("is ending", is_ending=True)
    summary = "is running" if script.has_coordinator else "is running, and has no mesh yet"
    return State(summary, access=access, has_coordinator=script.has_coordinator)
