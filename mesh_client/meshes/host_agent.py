"""Runs a host agent in this process."""

import asyncio
import contextlib
import errno
import functools
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable

import uvloop

from mesh_api.v1.submission_pb2 import StartRequest
from mesh_client.meshes.launch_options import WORKER_MODULE
from mesh_server.host.daemon import Daemon
from mesh_server.host.processes import signals
from mesh_server.host.submission.script import ScriptProcess
from mesh_server.model import descriptors
from mesh_server.model.address import Address
from mesh_server.model.limits import STOP_SECONDS
from mesh_server.model.submission import shell_status
from mesh_server.transport.grpc.credentials import Credentials
from mesh_server.transport.loop import keep_trimming
from mesh_server.transport.tasks import own_callbacks

_INHERITED = re.compile(
    r"^(?!\s*ipc:)(?P<advertised>[^@]+@)?(?P<host>[^@]+):fd(?P<number>[0-9]{1,9})\s*$"
)


def serve(
    listen: str,
    credentials: Credentials | None,
    *,
    insecure: bool = False,
    bulk_port: int = 0,
    on_listening: Callable[[Address], None] = lambda _: None,
    lifeline: int | None = None,
    submission: StartRequest | None = None,
) -> int:
    """Serve jobs until a controller's `shutdown()`, SIGTERM, Ctrl-C or the end of `lifeline`.

    After SIGTERM or SIGHUP it drains: it serves on for a while if it has procs.
    `listen` is as for `mesh host --listen`. `on_listening` gets the address that others should
    dial, once it takes calls. `lifeline` is a pipe's descriptor.

    It also ends with a submitted script, such as the one in `submission`, and returns that
    script's exit status. Otherwise it returns zero.
    """
    if type(bulk_port) is not int or not 0 <= bulk_port <= 65535:
        raise ValueError(f"the bulk port must be a number from 0 to 65535, not {bulk_port!r}")
    descriptors.raise_limit()

    async def run() -> ScriptProcess | None:
        loop = asyncio.get_running_loop()
        advertised, bound = Address.parse_pair(_INHERITED.sub(_take_over, listen))
        daemon = Daemon(bound, credentials, WORKER_MODULE, insecure=insecure, bulk_port=bulk_port)
        own_callbacks(daemon.fail_sessions)
        _take_signals(daemon)
        if lifeline is not None:
            loop.add_reader(lifeline, _stop_at_eof, lifeline, daemon)
        await daemon.start()
        if credentials is None and insecure and (bound.is_abstract or not bound.path):
            warning = f"anyone who can reach {daemon.address} can run code on this machine"
            print(f"actormesh: warning: {warning}", file=sys.stderr, flush=True)
        if submission:
            daemon.submission.start(submission)
        on_listening(advertised._replace(port=advertised.port or daemon.address.port))
        keep_trimming(loop)
        await daemon.serve()
        return daemon.submission.script

    if (script := uvloop.run(run())) is None or script.code is None:
        return 0
    _record_exit(script.job_dir.job, script.code)
    return shell_status(script.code)


def _record_exit(job: str, code: int) -> None:
    """Add a script's status to its job's history, unless that lies on a file system that hangs."""
    from mesh_server.history.writer import record_exit  # It loads SQLite.

    writer = threading.Thread(target=record_exit, args=[job, code], daemon=True)
    writer.start()
    writer.join(STOP_SECONDS)


def _take_over(match: re.Match[str]) -> str:
    """Close the inherited socket of `host:fdN`, and return `advertised@bound` for its port.

    gRPC cannot serve on a socket that it has not made, so it binds the same address again.
    """
    try:
        with socket.socket(fileno=os.dup(int(match["number"]))) as inherited:
            if inherited.proto != socket.IPPROTO_TCP or not inherited.getsockname()[1]:
                raise OSError(errno.EINVAL, "it is not a bound TCP socket")
            bound = Address(*inherited.getsockname()[:2])
            # The parent may still hold the socket, which must then leave the port free.
            inherited.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if inherited.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                inherited.shutdown(socket.SHUT_RDWR)
    except OSError as error:
        raise OSError(f"cannot listen on descriptor {match['number']}: {error.strerror}") from None
    os.close(int(match["number"]))
    return (match["advertised"] or f"{match['host']}:{bound.port}@") + str(bound)


def _take_signals(daemon: Daemon) -> None:
    def pass_on(number: signal.Signals) -> None:
        if daemon.submission.script:
            daemon.submission.script.send_signal(number)

    warnings = [each for each in signals.WARNING if not callable(signal.getsignal(each))]
    actions: dict[signal.Signals, Callable[[], object]] = {
        **dict.fromkeys(signals.ENDING, daemon.drain),
        signal.SIGINT: lambda: daemon.drain(0),
        **{each: functools.partial(pass_on, each) for each in warnings},
    }
    for number, action in actions.items():
        if signal.getsignal(number) != signal.SIG_IGN:
            with contextlib.suppress(ValueError):  # Only the main thread can take signals.
                asyncio.get_running_loop().add_signal_handler(number, action)


def _stop_at_eof(lifeline: int, daemon: Daemon) -> None:
    if not os.read(lifeline, 4096):
        asyncio.get_running_loop().remove_reader(lifeline)
        daemon.finished.set()
