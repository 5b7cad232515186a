"""The process of a submitted script, its output and its result."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from mesh_api.v1.submission_pb2 import SubmittedScript
from mesh_server.host.processes import signals
from mesh_server.host.processes.roots import boot_command, find_roots
from mesh_server.model import submission
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import CHUNK, STOP_SECONDS

_GUARD = "mesh_server.host.submission.guard"
_POLL_SECONDS = 0.05
_KILL_SECONDS = signals.DRAIN_SECONDS + 5
"""From SIGTERM to SIGKILL. It leaves time to store the result before a scheduler's own SIGKILL."""


class ScriptProcess:
    """A child that starts now, in the working directory. Make it on the main thread's loop.

    It writes straight to its output file, so a slow reader never holds it up.
    """

    def __init__(self, job: str, script: SubmittedScript, import_path: Sequence[str]) -> None:
        default = submission.submissions_directory() / f"{job}.run"
        self.directory = Path(os.fsdecode(script.run_directory) or default)
        submission.make_private(self.directory)
        self._allocation = self.directory / "allocation.json"
        self._job, self._link = job, self.directory / "job"
        self.code: int | None = None
        """Its exit status or minus its signal, once all that it started has gone too."""
        self._is_terminating, self._shares_sigterm = False, script.shares_sigterm
        env = {
            name: os.environ[name] for name in os.environ.keys() - {submission.ALLOCATION_VARIABLE}
        }
        env |= script.env
        env[submission.SUBMITTED_VARIABLE] = f"{os.getpid()}:{job}:{self._link}"
        if import_path:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [*import_path, env.get("PYTHONPATH")]))
        guard = [*boot_command(sys.executable, find_roots(_GUARD), _GUARD), str(os.getpid())]
        try:
            if script.allocation:
                submission.write_private(self._allocation, script.allocation)
                env[submission.ALLOCATION_VARIABLE] = str(self._allocation)
            with (self.directory / submission.OUTPUT_FILE).open("ab") as output:
                self._child = subprocess.Popen(
                    [*guard, sys.executable, "-u", *map(os.fsdecode, script.arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=env,
                    start_new_session=True,
                )
        except BaseException:
            self._remove_files()
            raise
        self.pid = self._child.pid

    @property
    def has_coordinator(self) -> bool:
        """Whether the script has started a job that has not ended."""
        return self._link.exists()

    @property
    def job_dir(self) -> JobDirectory:
        """The directory of that job."""
        return JobDirectory(self._job, self._link.resolve(), unix_links=False)

    async def wait(self) -> int:
        """Wait for its end and that of its job, store the result, and return `code`."""
        code = await asyncio.to_thread(self._child.wait)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # Whatever it has left in the background.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                while self.has_coordinator:  # That of a script which was killed ends its procs.
                    await asyncio.sleep(_POLL_SECONDS)
        self._remove_files()
        try:
            submission.write_record(self.directory / submission.RESULT_FILE, {"code": code})
        except OSError as error:  # The agent's own exit status still tells a scheduler.
            print(f"actormesh: cannot store the script's result: {error}", file=sys.stderr)
        self.code = code
        return code

    def send_signal(self, number: int) -> None:
        """Pass a signal on, unless it has ended."""
        self._child.send_signal(number)

    def terminate(self, *, after: float = 0.0) -> None:
        """Send SIGTERM, once, and SIGKILL if it then takes too long."""
        if not self._is_terminating:
            self._is_terminating, later = True, asyncio.get_running_loop().call_later
            later(after, self._child.terminate)
            later(_KILL_SECONDS, self._child.kill)

    def on_agent_signalled(self) -> None:
        """End it too. If it has had the same signal, a second would cut its handler short."""
        self.terminate(after=signals.DRAIN_SECONDS if self._shares_sigterm else 0.0)

    async def read(self, offset: int, *, follow: bool) -> AsyncIterator[bytes]:
        """Yield its output from `offset`: as far as it goes now, or with `follow` to the end."""
        with (self.directory / submission.OUTPUT_FILE).open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(offset)
            while follow or file.tell() < size:
                had_ended = self.code is not None
                if data := await asyncio.to_thread(file.read, CHUNK):
                    yield data
                elif had_ended or not follow:
                    return
                else:
                    await asyncio.sleep(_POLL_SECONDS)

    def _remove_files(self) -> None:
        for path in self._allocation, self._link:
            with contextlib.suppress(OSError):
                path.unlink()
