"""The messages between a host agent and its template, on descriptors that only they hold.

Requests go through a pipe, since an environment has no size limit. Reports come back as packets,
which can carry descriptors, and which a forked child can send without mixing with its parent's.
"""

import os
import pickle
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mesh_server.host.processes.preload import Stamp
from mesh_server.host.processes.recipe import Recipe

TEMPLATE_FLAG = "--template"

_LENGTH = struct.Struct("!Q")
_REPORT_BYTES = 1 << 15


class Prepare(NamedTuple):
    """Start procs from this recipe, until the next `Prepare`."""

    recipe: Recipe


class Fork(NamedTuple):
    """Start a proc, known from now on by `mark`, with variables of its `own` added."""

    mark: str
    own: Mapping[str, str]


class Kill(NamedTuple):
    """Kill a proc, unless it has ended."""

    mark: str


class Configure(NamedTuple):
    """The first request: what the host agent started the template with."""

    env: Mapping[str, str]
    roots: tuple[str, ...]
    """The directories that the runtime is imported from."""


class Quit(NamedTuple):
    """Kill everything and exit, but leave the scratch directory to the host agent."""


class Loading(NamedTuple):
    """The template is about to import a file that may change while the job runs."""

    path: str
    stamp: Stamp


class Unfit(NamedTuple):
    """Why the template cannot preload its modules. It exits, and never reports `Ready`."""

    reason: str


class Ready(NamedTuple):
    """The template has finished its imports. No request is sent before this."""


class Started(NamedTuple):
    """A proc was forked. The read ends of its stdout and stderr come with this report."""

    mark: str
    pid: int


class Failed(NamedTuple):
    """Why a proc could not start, briefly enough for one packet. `Exited` follows."""

    mark: str
    reason: str


class Exited(NamedTuple):
    """The last report about a proc, sent once it has been reaped."""

    mark: str
    summary: str
    code: int | None = None
    """Its exit status, or minus the signal that killed it. None if it was never forked."""


Request = Configure | Prepare | Fork | Kill | Quit
Report = Loading | Unfit | Ready | Started | Failed | Exited


def encode_request(request: Request) -> bytes:
    """The bytes that `read_request` turns back into `request`."""
    body = pickle.dumps(request)
    return _LENGTH.pack(len(body)) + body


def read_request(pipe: int) -> Request:
    """Wait for one request. Raises EOFError once the host agent has gone."""
    (length,) = _LENGTH.unpack(_read_exactly(pipe, _LENGTH.size))
    request: Request = pickle.loads(_read_exactly(pipe, length))
    return request


def _read_exactly(pipe: int, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (chunk := os.read(pipe, length - len(data))):
            raise EOFError
        data += chunk
    return data


def send_report(channel: socket.socket, report: Report, descriptors: Sequence[int] = ()) -> None:
    """Send one report, with copies of `descriptors`."""
    socket.send_fds(channel, [pickle.dumps(report)], descriptors)


def receive_report(channel: socket.socket) -> tuple[Report, list[int]]:
    """One report, and those of its descriptors that fitted. Raises EOFError after the last."""
    data, descriptors, _, _ = socket.recv_fds(channel, _REPORT_BYTES, 2)
    if not data:
        raise EOFError
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return pickle.loads(data), descriptors
