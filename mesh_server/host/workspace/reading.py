"""Reads a mirrored tree back, as the changes that make the same tree on another host."""

import contextlib
import os
import stat

from mesh_api.v1 import workspace_pb2 as wire
from mesh_server.host.workspace.record import Entry, Record
from mesh_server.host.workspace.tree import open_directory, state_of
from mesh_server.model.limits import MIB
from mesh_server.model.workspace import parts_of

_BATCH_BYTES = 2 * MIB


def read_entries(workspace: str, record: Record, request: wire.ReadRequest) -> wire.ReadResponse:
    """Carry out `Workspace.Read`. It reads only entries of `record`, and follows no symlink."""
    response, room = wire.ReadResponse(), _BATCH_BYTES
    for path in map(os.fsdecode, request.paths):
        entry, change = record.entries.get(path), wire.Change(path=os.fsencode(path))
        if not response.finished:
            change.offset, change.upload = request.offset, request.upload
        *parents, name = [*parts_of(os.fsdecode(request.tree)), *parts_of(path)] or [""]
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),  # A worker removed it.
            open_directory(workspace, parents, make=False) as parent,
        ):
            if entry:
                _fill(change, entry, name, parent, room)
        if change.kind == wire.CHANGE_KIND_PART and response.finished:
            break  # The next request begins with it, and has an upload for it.
        if change.kind:
            response.changes.append(change)
        if change.kind == wire.CHANGE_KIND_PART:
            response.offset = change.offset + len(change.data)
            break
        response.finished, room = response.finished + 1, room - len(change.data)
        if room <= 0:
            break
    return response


def _fill(change: wire.Change, entry: Entry, name: str, parent: int, room: int) -> None:
    status = os.lstat(name, dir_fd=parent)
    change.mode = stat.S_IMODE(status.st_mode)
    if state_of(name, parent) == entry.host_state:
        change.digest = entry.digest
    if stat.S_ISDIR(status.st_mode):
        change.kind = wire.CHANGE_KIND_DIRECTORY
    elif stat.S_ISLNK(status.st_mode):
        change.data = os.readlink(os.fsencode(name), dir_fd=parent)
        change.kind = wire.CHANGE_KIND_SYMLINK
    elif stat.S_ISREG(status.st_mode):
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=parent), "rb") as file:
            file.seek(change.offset)
            change.data = file.read(room)
            change.kind = wire.CHANGE_KIND_PART if file.read(1) else wire.CHANGE_KIND_FILE
