"""`mesh status`: prints a table of a job's hosts, procs and actors."""

import argparse
import bisect
import contextlib
import itertools
import math
import shutil
import sys
import time
from collections.abc import Iterator

import grpc

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client.cli import connect, display, past, submitted
from mesh_server.history.reader import History
from mesh_server.model.limits import MIB

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_SILENT_NOTE = (
    "silent: it did not answer in time. A thread may hold the GIL; `mesh stacks` shows where."
)


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("status", _status, help="show the hosts, procs and actors of a job")
    parser.add_argument("--watch", action="store_true", help="repeat until the job ends")
    parser.add_argument(
        "--interval", type=connect.seconds, default=1.0, metavar="SECONDS", help="between repeats"
    )
    connect.add_job_options(parser, json=True, past=True)


def _status(options: argparse.Namespace) -> None:
    past.resolve_last(options)
    if (submission := submitted.find(options)) is None:
        _show_meshes(options)
        return
    while (state := submitted.print_state(submission, options)).has_coordinator:
        try:
            _show_meshes(options)
            return
        except (grpc.RpcError, LookupError):
            if submission.state().has_coordinator:  # Otherwise it has ended just now.
                raise
    if state.outcome and not options.json:
        with contextlib.suppress(LookupError):  # It had no mesh, or its history is on its host.
            _show(History.of(submission.job).status(), options)


def _show_meshes(options: argparse.Namespace) -> None:
    if history := past.ended_history(options):
        for _ in past.readings(history, follow=options.watch, seconds=options.interval):
            print(past.heading(history.job()), file=sys.stderr if options.json else sys.stdout)
            _show(history.status(), options)
        return
    with connect.open_channel(options) as channel:
        stub = InspectionStub(channel)
        first = stub.GetStatus(api.GetStatusRequest(), timeout=connect.ANSWER_SECONDS)
        _show(first, options)
        while options.watch:
            time.sleep(options.interval)
            status = _poll(stub)
            if status is None or status.job != first.job:
                print(f"job {first.job} has ended", file=sys.stderr)
                return
            _show(status, options)


def _poll(stub: InspectionStub) -> api.GetStatusResponse | None:
    """Ask for the status until the job answers. Return None if it has ended."""
    while True:
        try:
            return stub.GetStatus(api.GetStatusRequest(), timeout=connect.ANSWER_SECONDS)
        except grpc.RpcError as error:
            if error.code() in connect.JOB_IS_GONE:
                return None
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
            print("the job is not answering", file=sys.stderr)


def _show(status: api.GetStatusResponse, options: argparse.Namespace) -> None:
    if options.json:
        display.print_json(display.plain(status))
    elif options.watch and sys.stdout.isatty():
        print(_CLEAR_SCREEN + _fit(_render(status)), flush=True)
    else:
        print(_render(status), end="\n\n" if options.watch else "\n", flush=True)


def _fit(text: str) -> str:
    """Keep the lines that fit on the screen, where a long one takes several rows."""
    size, lines = shutil.get_terminal_size(), text.splitlines()
    room = max(3, size.lines - 1)
    ends = list(itertools.accumulate(max(1, math.ceil(len(each) / size.columns)) for each in lines))
    if ends[-1] > room:
        kept = bisect.bisect_left(ends, room)
        lines[kept:] = [f"... and {len(lines) - kept} more lines"]
    return "\n".join(lines)


def _render(status: api.GetStatusResponse) -> str:
    head = [f"JOB {status.job}", "ID", "STATE", "PID", "CPU", "MEMORY", "QUEUED", "DOING"]
    text = display.table([head, *(row for host in status.hosts for row in _host_rows(host))])
    states = {proc.state for host in status.hosts for proc in host.procs}
    return f"{text}\n\n{_SILENT_NOTE}" if api.CONDITION_SILENT in states else text


def _host_rows(host: api.HostStatus) -> Iterator[list[str]]:
    name, detail = f"{'spare' if host.is_spare else 'host'} {host.name}", host.detail
    if host.replaced_by and host.replaced_by not in detail:
        detail = "; ".join(filter(None, [detail, f"spare {host.replaced_by} has taken its place"]))
    yield [name, "", display.state_word(host.state), "", "", "", "", detail]
    for proc in host.procs:
        yield _proc_row(proc)
        yield from map(_actor_row, proc.actors)


def _proc_row(proc: api.ProcStatus) -> list[str]:
    place = f" ({proc.coordinates})" if proc.coordinates else ""
    return [
        f"  proc {proc.name}[{proc.rank}]{place}",
        str(proc.mesh),
        display.state_word(proc.state),
        str(proc.pid or "-"),
        f"{proc.cpu_percent:.0f}%" if proc.HasField("cpu_percent") else "-",
        f"{proc.memory_bytes / MIB:.0f} MiB" if proc.HasField("memory_bytes") else "-",
        "",
        _first_line(proc.detail) or (f"restarts: {proc.restarts}" if proc.restarts else ""),
    ]


def _actor_row(actor: api.ActorStatus) -> list[str]:
    doing = _first_line(actor.detail)
    if actor.running and not doing:
        longest, others = actor.running[0], len(actor.running) - 1
        doing = f"{longest.endpoint}() for {display.duration(longest.seconds)}"
        doing += f", and {others} more" if others else ""
    queued = str(actor.queued) if actor.HasField("queued") else "-"
    name, state = f"    actor {actor.name}[{actor.rank}]", display.state_word(actor.state)
    return [name, str(actor.mesh), state, "", "", "", queued, doing]


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:200]
