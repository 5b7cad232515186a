"""`mesh debug --editor`: a loopback port for an editor, whose messages go on to a paused rank."""

import contextlib
import json
import os
import socket
import sys
import threading
import tokenize
from collections.abc import Callable, Iterator
from typing import BinaryIO

import grpc

from debugger import display
from debugger.editor import MAX_MESSAGE, failure
from debugger.editor_files import Json, checksums, lines_with_code
from debugger.interruptible import read_stream
from mesh_api.v1 import debugger_pb2 as api
from mesh_api.v1.debugger_pb2_grpc import DebuggerStub

_LOOPBACK = "127.0.0.1"
_MAX_HEADER = 256
_JOB_HAS_ENDED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


Gate = Callable[[socket.socket], bool]
"""Says whether a connection is from one of this user's processes."""


def run(
    channel: grpc.Channel, actor: str | None, rank: int | None, port: int, is_ours: Gate
) -> int:
    """Serve editors until the job ends. Without `actor` or `rank`, take the first paused."""
    stub = DebuggerStub(channel)
    with socket.create_server((_LOOPBACK, port)) as listener:
        pause = _choose(stub, actor, rank)
        _print_instructions(pause, listener.getsockname()[1])
        threading.Thread(target=_accept, args=(listener, stub, pause, is_ours), daemon=True).start()
        try:
            for _ in read_stream(stub.WaitEnd(api.WaitEndRequest())):
                pass
        except grpc.RpcError as error:
            if error.code() not in _JOB_HAS_ENDED:
                raise
    _say("The job has ended.")
    return 0


def _choose(stub: DebuggerStub, actor: str | None, rank: int | None) -> api.Pause:
    """Return the wanted pause. If nothing is paused yet, wait for it: ranks pause one by one."""

    def is_wanted(pause: api.Pause) -> bool:
        return actor in (None, pause.actor) and rank in (None, pause.rank)

    if not (pauses := stub.List(api.DebuggerListRequest()).sessions):
        _say("Waiting for it to pause." if actor else "Waiting for an actor to pause.")
        while not any(map(is_wanted, pauses)):
            more = len(pauses) + 1
            if len(pauses := stub.List(api.DebuggerListRequest(at_least=more)).sessions) < more:
                raise LookupError("the job has ended")
    if (pause := next(filter(is_wanted, pauses), None)) is None:
        wanted = repr(actor) if rank is None else f"rank {rank} of {actor!r}"
        raise LookupError(f"{wanted} is not paused\n{display.table(pauses)}")
    if len(pauses) > 1 and rank is None:
        _say(f"{display.table(pauses)}\nTo choose another, give ACTOR and RANK.")
    return pause


def _print_instructions(pause: api.Pause, port: int) -> None:
    entry = {
        "name": f"actormesh: rank {pause.rank} of {pause.actor}",
        "type": "debugpy",
        "request": "attach",
        "connect": {"host": _LOOPBACK, "port": port},
    }
    _say(
        f"Rank {pause.rank} of {pause.actor!r} is paused in {pause.function} "
        f"({pause.file}:{pause.line}).\nAttach to {_LOOPBACK}:{port}. "
        'In VS Code, add this to the "configurations" of .vscode/launch.json:'
    )
    print(json.dumps(entry, indent=4), flush=True)


def _accept(listener: socket.socket, stub: DebuggerStub, pause: api.Pause, is_ours: Gate) -> None:
    with contextlib.suppress(OSError):  # The listener has been closed.
        while True:
            connection = _Connection(listener.accept()[0], stub, pause)
            threading.Thread(target=connection.serve, args=[is_ours], daemon=True).start()


class _Connection:
    """One editor's connection, and the call that carries its messages."""

    def __init__(self, connection: socket.socket, stub: DebuggerStub, pause: api.Pause) -> None:
        self._socket = connection
        self._stub = stub
        self._pause = pause

    def serve(self, is_ours: Gate) -> None:
        with self._socket, self._socket.makefile("rb") as file, contextlib.suppress(OSError):
            try:
                # Whoever is let in can run code in the job, and any local user can dial the port.
                if not is_ours(self._socket):
                    _say("Refused a connection that is not from one of your own processes.")
                elif first := _read_request(file):
                    self._relay(first, file)
            except ValueError as error:
                _say(f"Refused a connection: {error}.")
            finally:
                self._socket.shutdown(socket.SHUT_RDWR)  # It ends gRPC's read of `file`.

    def _relay(self, first: Json, file: BinaryIO) -> None:
        title, has_answer = f"rank {self._pause.rank} of {self._pause.actor!r}", False
        ending = ""
        try:
            for response in self._stub.Edit(self._requests(first, file)):
                if response.message:
                    if not has_answer:
                        _say(f"An editor has attached to {title}.")
                    has_answer = True
                    self._write(_with_local_files(json.loads(response.message)))
                ending = response.ending and f"{title} {response.ending}"
        except grpc.RpcError as error:
            is_over = error.code() in _JOB_HAS_ENDED
            ending = "the job has ended" if is_over else error.details() or error.code().name
        _say(f"Detached: {ending or 'the editor has gone, and a paused rank stays paused'}.")
        if not has_answer:
            self._write({**failure(first, ending), "seq": 1})

    def _requests(self, first: Json, file: BinaryIO) -> Iterator[api.EditRequest]:
        name = f"{self._pause.actor.removesuffix(f'.{self._pause.mesh}')}.{self._pause.mesh}"
        yield api.EditRequest(actor=name, rank=self._pause.rank, message=json.dumps(first))
        try:
            while request := _read_request(file):
                yield api.EditRequest(message=json.dumps(_with_code_lines(request)))
        except OSError:
            pass
        except ValueError as error:
            _say(f"The editor is dropped: {error}.")

    def _write(self, message: Json) -> None:
        data = json.dumps(message).encode()
        with contextlib.suppress(OSError):  # The reader sees the same, and ends the call.
            self._socket.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))


def _read_request(file: BinaryIO) -> Json | None:
    """Return the next DAP request, or None at the end. `ValueError` for anything else.

    The first line is checked strictly, since a web page can have a browser send HTTP to the port.
    """
    if not (header := file.readline(_MAX_HEADER)):
        return None
    name, _, size = header.partition(b":")
    if name.lower() != b"content-length" or not size.strip().isdigit():
        raise ValueError("it does not speak the Debug Adapter Protocol")
    if int(size) > MAX_MESSAGE:
        raise ValueError(f"it sent a message of {int(size)} bytes; the limit is {MAX_MESSAGE}")
    while file.readline(_MAX_HEADER).strip():
        pass
    match json.loads(file.read(int(size))):
        case {"type": "request", "seq": int(), "command": str()} as request:
            return dict(request)
    raise ValueError("it sent a message that is no request")


def _with_local_files(message: Json) -> Json:
    """Have the editor open this machine's own files, where they equal the rank's."""
    if message.get("command") == "stackTrace":
        for source in (frame["source"] for frame in message["body"].get("stackFrames", ())):
            text = _local_text(source["path"])
            if text is not None and checksums(text) == source.get("checksums"):
                source["sourceReference"] = 0
            source.pop("checksums", None)  # They are of the text, and editors check the bytes.
    return message


def _with_code_lines(request: Json) -> Json:
    """Say which lines of a local file can have a breakpoint. The rank may not have it yet."""
    match request:
        case {"command": "setBreakpoints", "arguments": {"source": {"path": str(path)} as source}}:
            if not source.get("sourceReference") and (text := _local_text(path)) is not None:
                request["arguments"]["source"]["codeLines"] = lines_with_code(text)
    return request


def _local_text(path: str) -> str | None:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if os.path.isfile(path):
            with tokenize.open(path) as file:
                return file.read()
    return None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
