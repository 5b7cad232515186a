"""The console behind `mesh debug`."""

import contextlib
import pdb
import queue
import sys
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from debugger import display, grammar
from debugger.keyboards import Keyboard, Piped, Terminal
from mesh_api.v1 import debugger_pb2 as api
from mesh_api.v1.debugger_pb2_grpc import DebuggerStub

HELP = """\
list, l                        show the paused actors
attach ACTOR RANK, a           use one actor's pdb, until `detach`
cast ACTOR ranks(...) COMMAND  give a pdb command to several ranks:
                                 ranks(3)  ranks(1,4,6)  ranks(2:10:2)  ranks(:)
                                 ranks(hosts=0, gpus=1:5:2, dp=(3,6))
continue, c                    clear breakpoints and resume all
quit, q                        leave, with the actors still paused
help, h                        show this"""

_PROMPT = "mesh> "
_LEAVING = ("detach", "quit", "q", "exit")
_PDB_WORDS = [name[3:] for name in dir(pdb.Pdb) if name.startswith("do_") and name != "do_EOF"]
_COMPLETION_SECONDS = 2


class Console:
    """`patience` is how many seconds `cast` and piped input wait for code that runs."""

    def __init__(self, channel: grpc.Channel, keyboard: Keyboard, patience: float) -> None:
        self._stub = DebuggerStub(channel)
        self._keyboard = keyboard
        self._patience = patience
        self._farewell = ""
        self._has_failed = False

    def run(self) -> int:
        """Serve commands to the end. Return 1 if a piped one failed or was cut off, or else 0."""
        claim = self._stub.Claim(api.ClaimRequest())
        next(claim)
        watcher = threading.Thread(target=self._watch, args=(claim,), name="claim")
        watcher.start()
        try:
            if self._keyboard.is_interactive:
                _say(f"{display.table(self._sessions())}\nType `help` for the commands.")
            with contextlib.suppress(EOFError):
                while self._serve(self._keyboard.read(_PROMPT, self._suggest)):
                    pass
        finally:
            claim.cancel()
            watcher.join()
        if self._farewell:
            _say(self._farewell)
        return int(self._has_failed and not self._keyboard.is_interactive)

    def _watch(self, claim: Iterator[api.ClaimResponse]) -> None:
        try:
            next(claim, None)
        except grpc.RpcError as error:
            self._note_loss(error)
            if self._keyboard.unplug() and error.code() != grpc.StatusCode.CANCELLED:
                self._has_failed = True
        else:
            self._farewell = "The job has ended."
            self._keyboard.unplug()

    def _note_loss(self, error: grpc.RpcError) -> None:
        if error.code() == grpc.StatusCode.ABORTED:
            self._farewell = "Another console has taken over."
        elif error.code() != grpc.StatusCode.CANCELLED:
            self._farewell = "The job has ended, or cannot be reached."

    def _serve(self, line: str) -> bool:
        """Carry out a line, and return whether to go on."""
        try:
            return not line.strip() or self._obey(grammar.parse(line))
        except grammar.CommandError as error:
            self._complain(str(error))
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.UNAVAILABLE):
                self._note_loss(error)
                self._has_failed = True
                return False
            self._complain(error.details() or error.code().name)
        except KeyboardInterrupt:
            if not self._keyboard.is_interactive:
                raise
            _say("\nStopped waiting. The actor runs on, and is listed when it pauses again.")
        return True

    def _obey(self, command: grammar.Command) -> bool:
        match command:
            case grammar.Attach(actor, rank):
                self._attach(actor, rank)
            case grammar.Cast(actor, criteria, line):
                request = api.CastRequest(
                    actor=actor, criteria=criteria, line=line, timeout_seconds=self._patience
                )
                _say(display.folded(self._stub.Cast(request)))
            case "list":
                _say(display.table(self._sessions()))
            case "continue":
                count = self._stub.Resume(api.ResumeRequest()).resumed
                _say(f"Resumed {count} {'actor' if count == 1 else 'actors'}.")
            case "help":
                _say(HELP)
            case "detach":
                _say("Not attached.")
        return command != "quit"

    def _attach(self, actor: str, rank: int) -> None:
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        patience = 0 if self._keyboard.is_interactive else self._patience
        requests.put(api.DebuggerAttachRequest(actor=actor, rank=rank, timeout_seconds=patience))
        call = self._stub.Attach(iter(requests.get, None))
        try:
            for response in _read_aside(call):
                if response.HasField("output"):
                    print(response.output, end="", flush=True)
                elif response.HasField("ending"):
                    _say(f"Detached: rank {rank} of {actor!r} {response.ending}.")
                elif (line := self._read_for_pdb(response.prompt)) is None:
                    return
                else:
                    requests.put(api.DebuggerAttachRequest(line=line))
        finally:
            requests.put(None)
            call.cancel()

    def _read_for_pdb(self, prompt: str) -> str | None:
        try:
            line = self._keyboard.read(prompt, lambda words: [] if words else _attached_words())
        except EOFError:
            return None
        return None if line.strip() in _LEAVING else line

    def _sessions(self, timeout: float | None = None) -> list[api.Pause]:
        return list(self._stub.List(api.DebuggerListRequest(), timeout=timeout).sessions)

    def _suggest(self, words: list[str]) -> list[str]:
        with contextlib.suppress(grpc.RpcError):
            match words:
                case []:
                    return ["attach", "cast", *grammar.WORDS[:-1]]
                case ["attach" | "a" | "cast"]:
                    return [each.actor for each in self._sessions(_COMPLETION_SECONDS)]
                case ["attach" | "a", actor]:
                    pauses = self._sessions(_COMPLETION_SECONDS)
                    return [str(each.rank) for each in pauses if each.actor == actor]
                case ["cast", _]:
                    return ["ranks("]
                case ["cast", *_, last] if last.endswith(")"):
                    return _PDB_WORDS
        return []

    def _complain(self, text: str) -> None:
        self._has_failed = True
        print(text, file=sys.stderr, flush=True)


def run(channel: grpc.Channel, patience: float) -> int:
    """Run a console on stdin and stdout, and return its exit status."""
    keyboard = Terminal() if sys.stdin.isatty() and sys.stdout.isatty() else Piped()
    return Console(channel, keyboard, patience).run()


def _read_aside(call: Iterator[api.DebuggerAttachResponse]) -> Iterator[api.DebuggerAttachResponse]:
    """Read a stream on another thread. Ctrl-C inside gRPC's own wait can wreck its locks."""
    items: queue.SimpleQueue[api.DebuggerAttachResponse | Exception] = queue.SimpleQueue()

    def pump() -> None:
        try:
            while True:
                items.put(next(call))
        except Exception as ending:
            items.put(ending)

    threading.Thread(target=pump, name="attached", daemon=True).start()
    while not isinstance(item := items.get(), Exception):
        yield item
    if not isinstance(item, StopIteration):
        raise item


def _attached_words() -> list[str]:
    return ["detach", *_PDB_WORDS]


def _say(text: str) -> None:
    print(text, flush=True)
