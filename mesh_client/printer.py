"""Shows the output of procs on the controller's stdout and stderr."""

import codecs
import contextlib
import sys
import threading

import grpc

from mesh_api.v1 import logs_pb2_grpc
from mesh_api.v1.logs_pb2 import StreamRequest, Writing
from mesh_server.transport import rpc

Source = tuple[int, int, int]


class Tagger:
    """Turns what procs write into text in which each line names its mesh and rank."""

    def __init__(self) -> None:
        self._undecoded: dict[Source, bytes] = {}
        self._unfinished: dict[int, Source] = {}

    def text_of(self, writing: Writing) -> str:
        """Return what to print for `writing`. Another proc's unfinished line is ended first."""
        source = writing.mesh, writing.rank, writing.descriptor
        data = self._undecoded.pop(source, b"") + writing.data
        text, used = codecs.utf_8_decode(data, "replace")
        if used < len(data):
            self._undecoded[source] = data[used:]
        if not text:
            return ""
        tag = f"[{writing.mesh_name} {writing.rank}] "
        previous = self._unfinished.pop(writing.descriptor, None)
        start = "" if previous == source else f"\n{tag}" if previous else tag
        body = text[:-1].replace("\n", f"\n{tag}") + text[-1]
        if not text.endswith("\n"):
            self._unfinished[writing.descriptor] = source
        return start + body


class Printer:
    """Reads `Logs.Stream` on a thread of its own, so that a blocked terminal delays no call."""

    def __init__(self, socket: str) -> None:
        self._channel = rpc.blocking_channel(socket)
        self._thread = threading.Thread(target=self._run, name="mesh-output", daemon=True)
        self._thread.start()

    def finish(self, timeout: float) -> None:
        """Wait until the job's last output has been printed."""
        self._thread.join(timeout)
        self._channel.close()

    def _run(self) -> None:
        tagger = Tagger()
        with contextlib.suppress(grpc.RpcError):
            for response in logs_pb2_grpc.LogsStub(self._channel).Stream(StreamRequest()):
                if response.skipped:
                    _show(2, f"[actormesh] skipped {response.skipped} writes that came too fast\n")
                for writing in response.writings:
                    _show(writing.descriptor, tagger.text_of(writing))


def _show(descriptor: int, text: str) -> None:
    stream = sys.stdout if descriptor == 1 else sys.stderr
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It was closed or removed.
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
