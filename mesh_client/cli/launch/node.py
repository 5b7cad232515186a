"""The launcher's helper on each host. It runs no user code, so it answers when ranks cannot."""

import contextlib
import errno
import importlib.util
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from mesh_client.actors.actor import Actor, endpoint
from mesh_server.host.network.ports import reserve_port


class Node(Actor):
    """Signals a host's ranks. On the first host it also runs their store."""

    _store: subprocess.Popen[bytes] | None = None

    @endpoint
    def signal(self, pids: Sequence[int], number: int, *, with_children: bool) -> None:
        """Signal ranks. Each leads a process group, which has the processes that it started."""
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-pid if with_children else pid, number)

    @endpoint
    def start_store(self, port: int, chosen_address: str | None) -> bool:
        """Listen on `port` at once, and serve it when torch has loaded. False if there is no torch.

        Raises:
            ValueError: The port is taken, or the address that the user chose is another machine's.
        """
        if chosen_address:
            _require_own(chosen_address)
        if importlib.util.find_spec("torch") is None:
            return False
        program = [sys.executable, "-P", "-Wignore", str(Path(__file__).with_name("store.py"))]
        try:
            with reserve_port(port) as listener:
                listener.listen(socket.SOMAXCONN)
                descriptor = listener.fileno()
                self._store = subprocess.Popen([*program, str(descriptor)], pass_fds=[descriptor])
        except OSError as error:
            raise ValueError(
                f"cannot listen on port {port} of {socket.gethostname()}: {error.strerror}; "
                "without --master-port, a free one is taken"
            ) from None
        return True

    def __cleanup__(self, error: BaseException | None) -> None:
        if self._store:
            self._store.kill()
            self._store.wait()


def _require_own(address: str) -> None:
    """Ranks would wait for minutes at an address where no store is."""
    advice = "leave it out, and that host's own is used"
    try:
        found = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise ValueError(f"the first host cannot look up {address!r} ({error}); {advice}") from None
    for family, *_, place in found:
        try:
            with socket.socket(family) as trial:
                return trial.bind(place)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                return None
    raise ValueError(f"{address} is no address of the first host, {socket.gethostname()}; {advice}")
