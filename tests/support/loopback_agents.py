"""`mesh host` processes on this machine, by default on loopback and without credentials."""

import contextlib
import os
import socket
import subprocess

from support import MESH, WAIT


class Agent:
    """Ends with its `with` block. Its procs have its `name` in the variable `AGENT`."""

    def __init__(self, name="", listen="127.0.0.1:0", pass_fds=(), options=()):
        self.process = subprocess.Popen(
            [*MESH, "host", "--listen", listen, "--until-eof", *options],
            pass_fds=pass_fds,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "AGENT": name},
        )
        self._address = None

    @property
    def address(self):
        """Waits until it listens."""
        line = self._address or self.process.stdout.readline()
        self._address = line.removeprefix("listening on ").strip()
        return self._address

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.stdin.close()
            try:
                self.process.wait(WAIT)
            finally:
                self.process.kill()


@contextlib.contextmanager
def reserved_address(host="127.0.0.1"):
    """An address that refuses connections, until an agent is told to listen there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield f"{host}:{holder.getsockname()[1]}"
