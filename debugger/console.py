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
from debugger.interruptible import read_stream
from debugger.line_sources import LineSource, PipeSource, TerminalSource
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
_DETACH_WORDS = ("detach", "quit", "q", "exit")
_PDB_WORDS = [name[3:] for name in dir(pdb.Pdb) if name.startswith("do_") and name != "do_EOF"]
_COMPLETION_SECONDS = 2


class Console:
    """Reads the user's commands, and carries them out through the job's `Debugger` service.

    `timeout` is how many seconds `cast` and piped input wait for resumed code to pause again.
    """

    def __init__(self, channel: grpc.Channel, source: LineSource, timeout: float) -> None:
        self._stub = DebuggerStub(channel)
        self._source = source
        self._timeout = timeout
        self._exit_message = ""
        self._has_failed = False

    def run(self) -> int:
        """Run until `quit` or the end of input, and return the exit status.

        The status is 1 if input is piped and a command failed or was cut off. Otherwise it is 0.
        """
        claim = self._stub.Claim(api.ClaimRequest())
        next(claim)
        watcher = threading.Thread(target=self._watch_claim, args=(claim,), name="claim")
        watcher.start()
        try:
            if self._source.is_interactive:
                _print(f"{display.table(self._sessions())}\nType `help` for the commands.")
            with contextlib.suppress(EOFError):
                while self._handle_line(self._source.read(_PROMPT, self._suggest)):
                    pass
        finally:
            claim.cancel()
            watcher.join()
        if self._exit_message:
            _print(self._exit_message)
        return int(self._has_failed and not self._source.is_interactive)

    def _watch_claim(self, claim: Iterator[api.ClaimResponse]) -> None:
        """End the input when another console takes over or the job ends. Runs on a thread."""
        try:
            next(claim, None)
        except grpc.RpcError as error:
            self._on_disconnect(error)
            if self._source.close() and error.code() != grpc.StatusCode.CANCELLED:
                self._has_failed = True
        else:
            self._exit_message = "The job has ended."
            self._source.close()

    def _on_disconnect(self, error: grpc.RpcError) -> None:
        if error.code() == grpc.StatusCode.ABORTED:
            self._exit_message = "Another console has taken over."
        elif error.code() != grpc.StatusCode.CANCELLED:
            self._exit_message = "The job has ended, or cannot be reached."

    def _handle_line(self, line: str) -> bool:
        """Carry out a line, and return whether to go on."""
        try:
            return not line.strip() or self._execute(grammar.parse(line))
        except grammar.CommandError as error:
            self._print_error(str(error))
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.UNAVAILABLE):
                self._on_disconnect(error)
                self._has_failed = True
                return False
            self._print_error(error.details() or error.code().name)
        except KeyboardInterrupt:
            if not self._source.is_interactive:
                raise
            _print("\nStopped waiting. The actor runs on, and is listed when it pauses again.")
        return True

    def _execute(self, command: grammar.Command) -> bool:
        match command:
            case grammar.Attach(actor, rank):
                self._attach(actor, rank)
            case grammar.Cast(actor, criteria, line):
                request = api.CastRequest(
                    actor=actor, criteria=criteria, line=line, timeout_seconds=self._timeout
                )
                _print(display.folded(read_stream(self._stub.Cast(request))))
            case "list":
                _print(display.table(self._sessions()))
            case "continue":
                count = self._stub.Resume(api.ResumeRequest()).resumed
                _print(f"Resumed {count} {'actor' if count == 1 else 'actors'}.")
            case "help":
                _print(HELP)
            case "detach":
                _print("Not attached.")
        return command != "quit"

    def _attach(self, actor: str, rank: int) -> None:
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        timeout = 0 if self._source.is_interactive else self._timeout
        requests.put(api.DebuggerAttachRequest(actor=actor, rank=rank, timeout_seconds=timeout))
        call = self._stub.Attach(iter(requests.get, None))
        responses = read_stream(call)
        try:
            for response in responses:
                if response.HasField("output"):
                    print(response.output, end="", flush=True)
                elif response.HasField("ending"):
                    _print(f"Detached: rank {rank} of {actor!r} {response.ending}.")
                elif (line := self._read_for_pdb(response.prompt)) is None:
                    return
                else:
                    requests.put(api.DebuggerAttachRequest(line=line))
        finally:
            requests.put(None)
            call.cancel()
            responses.close()

    def _read_for_pdb(self, prompt: str) -> str | None:
        try:
            line = self._source.read(prompt, lambda words: [] if words else ["detach", *_PDB_WORDS])
        except EOFError:
            return None
        return None if line.strip() in _DETACH_WORDS else line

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

    def _print_error(self, text: str) -> None:
        self._has_failed = True
        print(text, file=sys.stderr, flush=True)


def run(channel: grpc.Channel, timeout: float) -> int:
    """Run a console on stdin and stdout, and return its exit status."""
    source = TerminalSource() if sys.stdin.isatty() and sys.stdout.isatty() else PipeSource()
    return Console(channel, source, timeout).run()


def _print(text: str) -> None:
    print(text, flush=True)
