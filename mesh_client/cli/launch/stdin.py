"""Gives ranks the launcher's input: the descriptor itself on its machine, and else a copy."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence

from mesh_client.actors.actor import Actor, endpoint
from mesh_client.errors import ActorError, SupervisionError
from mesh_server.model.job_directory import JobDirectory

_CHUNK = 1 << 16
_POLL_SECONDS = 0.1


class Receiver:
    """A rank's socket, in the job's private directory, over which `share` sends a descriptor."""

    def __init__(self) -> None:
        self.path = str(JobDirectory.from_environ(os.environ).path / f"{os.getpid()}.stdin")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.path)

    def receive(self) -> None:
        """Make the descriptor this process's stdin."""
        with self._socket:
            _, (descriptor,), _, _ = socket.recv_fds(self._socket, 1, 1)
        os.unlink(self.path)
        _become_stdin(descriptor)


def share(paths: Sequence[str]) -> None:
    """Send this process's stdin to each `Receiver`."""
    for path in paths:
        sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with sender, contextlib.suppress(ConnectionError):  # A rank's death is reported otherwise.
            sender.connect(path)
            socket.send_fds(sender, [b"0"], [0])


class Feeder(Actor):
    """Makes a pipe its proc's stdin, and writes to that."""

    @endpoint
    def open(self) -> None:
        """Make the pipe."""
        reader, writer = os.pipe()
        self._pipe = os.fdopen(writer, "wb")
        _become_stdin(reader)

    @endpoint
    def write(self, data: bytes) -> None:
        """Write `data` once there is room. No data ends the input."""
        self._pipe.write(data)
        self._pipe.flush() if data else self._pipe.close()


@contextlib.contextmanager
def copying_to(feeder: Feeder) -> Iterator[None]:
    """Within the block, copy this process's stdin to the feeder's proc."""
    feeder.open.call_one().get()
    is_over = threading.Event()
    threading.Thread(target=_copy, args=(feeder, is_over), name="mesh-stdin", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _copy(feeder: Feeder, is_over: threading.Event) -> None:
    # A job in a shell's background that reads the terminal then gets an error, and is not stopped.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with contextlib.suppress(ActorError, SupervisionError):
        while not is_over.is_set():
            if select.select([0], [], [], _POLL_SECONDS)[0] and not is_over.is_set():
                try:
                    data = os.read(0, _CHUNK)
                except OSError:
                    is_over.wait(_POLL_SECONDS)
                    continue
                feeder.write.call_one(data).get()
                if not data:
                    return


def _become_stdin(descriptor: int) -> None:
    os.dup2(descriptor, 0)
    os.close(descriptor)
    # The old object has noted that /dev/null can seek.
    stream = os.fdopen(0, encoding=sys.stdin.encoding, errors=sys.stdin.errors, closefd=False)
    vars(sys).update(stdin=stream, __stdin__=stream)
