"""Works out the steps that make one host's tree equal to the local one."""

import contextlib
import hashlib
import io
import os
import stat
from collections.abc import Iterator

from mesh_api.v1 import workspace_pb2 as wire
from mesh_client.workspace.scanning import Scan
from mesh_client.workspace.sources import Relocation, Source
from mesh_server.model.limits import MIB

BATCH_BYTES = 2 * MIB
_STEP_BYTES = 2048  # What a step counts for beside its data, which bounds the steps in a batch.
_DIRECTORY = "directory"


Content = io.BufferedReader | io.BytesIO


class TreeDiff:
    """How a host's tree differs from the local one. `batches` fills in `sent` and `deleted`."""

    def __init__(
        self, source: Source, scan: Scan, survey: wire.SurveyResponse, moves: Relocation | None
    ) -> None:
        self._source = source
        self._scan = scan
        self._survey = survey
        self._moves = moves
        self.sent: list[str] = []
        self.deleted: list[str] = []

    def batches(self) -> Iterator[list[wire.Change]]:
        """Yield the steps, reading no further ahead than one batch."""
        batch, size = [], 0
        for change in self._changes():
            batch.append(change)
            size += len(change.data) + _STEP_BYTES
            if size >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _changes(self) -> Iterator[wire.Change]:
        paths = os.fsdecode(b"\0".join(self._survey.paths)).split("\0")
        stamps = dict(zip(paths, self._survey.stamps, strict=False))
        digests = dict(zip(paths, self._survey.digests, strict=False))
        suffix = self._moves.stamp_suffix if self._moves else ""
        stale = {
            path: stamp and stamp + suffix
            for path, stamp in self._scan.stamps.items()
            if not stamp or stamps.get(path) != stamp + suffix
        }
        gone = stamps.keys() - self._scan.stamps.keys()
        retyped = {
            path
            for path in stale
            if path in digests and (digests[path] == _DIRECTORY) != (path in self._scan.directories)
        }
        self.deleted += gone
        for path in sorted(gone | retyped, reverse=True):
            yield wire.Change(kind=wire.CHANGE_KIND_DELETE, path=os.fsencode(path))
        for path, stamp in stale.items():
            with contextlib.suppress(FileNotFoundError):  # The next sync sees that it has gone.
                yield from self._put(path, stamp, digests.get(path, ""))

    def _put(self, path: str, stamp: str, host_digest: str) -> Iterator[wire.Change]:
        local = f"{self._source.local}/{path}"
        mode = os.lstat(local).st_mode
        change = wire.Change(path=os.fsencode(path), mode=stat.S_IMODE(mode), stamp=stamp)
        if stat.S_ISDIR(mode):
            change.kind, change.digest = wire.CHANGE_KIND_DIRECTORY, _DIRECTORY
        elif stat.S_ISLNK(mode):
            target = os.readlink(os.fsencode(local))
            change.kind = wire.CHANGE_KIND_SYMLINK
            change.data = self._moves.text(target) if self._moves else target
            change.digest = f"link {hashlib.sha256(change.data).hexdigest()}"
        else:
            with open(local, "rb") as file:
                yield from _file_steps(change, self._relocated(file, path), host_digest)
        if change.digest != host_digest and not stat.S_ISDIR(mode):
            self.sent.append(path)
        if change.digest != host_digest or stamp:
            yield change

    def _relocated(self, file: io.BufferedReader, path: str) -> Content:
        is_prefixed = path in self._source.prefixed
        if not self._moves or (not is_prefixed and b"\0" in file.peek()):
            return file
        if b"\0" not in (content := file.read()):
            return io.BytesIO(self._moves.text(content))
        return io.BytesIO(self._moves.binary(content, file.name) if is_prefixed else content)


def _file_steps(change: wire.Change, content: Content, host_digest: str) -> Iterator[wire.Change]:
    """Fill in `change` as a file's last step, and yield the parts that must go before it."""
    if host_digest:
        present = hashlib.file_digest(content, "sha256").hexdigest()
        if host_digest.endswith(f":{present}"):
            change.kind, change.digest = wire.CHANGE_KIND_KEEP, f"{change.mode:o}:{present}"
            return
        content.seek(0)
    digest = hashlib.sha256(chunk := content.read(BATCH_BYTES))
    while len(chunk) == BATCH_BYTES:
        change.upload = change.upload or os.urandom(16).hex()
        yield wire.Change(
            kind=wire.CHANGE_KIND_PART,
            path=change.path,
            upload=change.upload,
            offset=change.offset,
            data=chunk,
        )
        change.offset += len(chunk)
        digest.update(chunk := content.read(BATCH_BYTES))
    change.kind, change.data = wire.CHANGE_KIND_FILE, chunk
    change.digest = f"{change.mode:o}:{digest.hexdigest()}"
