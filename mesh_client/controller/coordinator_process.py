"""The coordinator, as a child process of the controller."""

import contextlib
import os
import shutil
import subprocess
import sys
from typing import IO, cast

from mesh_client.meshes import launch_options
from mesh_client.meshes.launch_options import WORKER_MODULE
from mesh_server.host.processes.orphans import MARK_VARIABLE, NO_MARK
from mesh_server.host.processes.roots import boot_command, find_roots
from mesh_server.model import descriptors
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import STOP_SECONDS

_MODULE = "mesh_server.coordinator.boot"


class CoordinatorProcess:
    """A child process that starts now, and serves the job in `job_dir` until its stdin closes."""

    def __init__(self, job_dir: JobDirectory) -> None:
        self._job_dir = job_dir
        try:
            # gRPC, which starts next, crashes if it finds no descriptor.
            descriptors.require(descriptors.BASE, "this process", "to start a job")
            self._child = _start(job_dir)
        except BaseException:
            job_dir.path.rmdir()
            raise
        self._lifeline = cast(IO[bytes], self._child.stdin)
        self._listening = cast(IO[bytes], self._child.stdout)

    def wait_until_listening(self) -> None:
        """Block until its socket takes connections. `RuntimeError` if it exits first."""
        with self._listening:
            if not self._listening.read(1):
                raise RuntimeError(f"the coordinator exited with code {self._child.wait()}")

    def end(self) -> None:
        """Ask it to exit, kill it if it does not, and remove the job's directory."""
        self._listening.close()
        self._lifeline.close()
        try:
            self._child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            # Not even a kill ends a process that is closing its history on a hung file system.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(STOP_SECONDS)
        shutil.rmtree(self._job_dir.path, ignore_errors=True)

    def disown(self) -> None:
        """In a forked child, close the pipe, so that it still ends when the script does."""
        self._lifeline.close()
        self._child.returncode = 0


def _start(job_dir: JobDirectory) -> "subprocess.Popen[bytes]":
    command = boot_command(sys.executable, find_roots(WORKER_MODULE), _MODULE)
    return subprocess.Popen(
        [*command, WORKER_MODULE, *(["torch"] if launch_options.uses_torch() else [])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if _has_stderr() else subprocess.DEVNULL,
        # Its first template is a fork of it, and a mark can only be overwritten in place.
        env=os.environ | job_dir.to_environ() | {MARK_VARIABLE: NO_MARK},
        start_new_session=True,  # Ctrl-C is for the script alone.
    )


def _has_stderr() -> bool:
    with contextlib.suppress(OSError):
        return os.get_inheritable(2)
    return False
