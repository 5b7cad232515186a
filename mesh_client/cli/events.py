"""`mesh events`: prints the starts, failures and stops of a job's meshes."""

import argparse
import sys
import textwrap
import time
from collections.abc import Iterator

from debugger.interruptible import read_stream
from mesh_api.v1.supervision_pb2 import EVENT_KIND_SPARES, Event, EventKind, WatchRequest
from mesh_api.v1.supervision_pb2_grpc import SupervisionStub
from mesh_client.cli import connect, display, past
from mesh_server.model import failures
from mesh_server.model.ids import GATEWAY


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("events", _events, help="show the starts, failures and stops of meshes")
    parser.add_argument("mesh", nargs="?", help="a name or id; by default, every mesh")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    connect.add_job_options(parser, json=True, past=True)


def _events(options: argparse.Namespace) -> None:
    has_shown = False
    for event in _read(options):
        if _is_wanted(event, options.mesh):
            _show(event, as_json=options.json)
            has_shown = True
    if options.mesh is not None and not has_shown:
        raise LookupError(f"the job has no events of a mesh named {options.mesh!r}")


def _read(options: argparse.Namespace) -> Iterator[Event]:
    if history := past.ended_history(options):
        shown = 0
        for _ in past.readings(history, follow=options.follow):
            for number, event in history.events(after=shown):
                shown = number
                yield event
        return
    request = WatchRequest(past=True, until_now=not options.follow)
    timeout = None if options.follow else connect.ANSWER_SECONDS
    with connect.open_channel(options) as channel:
        for response in read_stream(SupervisionStub(channel).Watch(request, timeout=timeout)):
            if response.skipped:
                print(f"mesh: {response.skipped} events are no longer kept", file=sys.stderr)
            yield from response.events


def _is_wanted(event: Event, mesh: str | None) -> bool:
    names = None, event.mesh_name, str(event.mesh), str(event.proc_mesh)
    return event.mesh != GATEWAY.mesh and mesh in names


def _show(event: Event, *, as_json: bool) -> None:
    if as_json:
        display.print_json(display.plain(event))
        return
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))
    kind = "procs" if event.mesh == event.proc_mesh else "actors"
    line = f"{when}  {display.enum_word(EventKind.Name(event.kind)):10}  {kind} {event.mesh_name!r}"
    line += f" (id {event.mesh})"
    if event.kind == EVENT_KIND_SPARES:  # It is about no mesh.
        line = f"{when}  {'spares':10}  {event.detail}"
    if event.ranks:
        line += f", {failures.name_ranks(event.ranks)} {event.detail}".rstrip()
    if event.failure.HasField("stop_reason"):
        line += f": {event.failure.stop_reason}"
    elif event.HasField("failure"):
        line += "\n" + textwrap.indent(failures.report(event.failure), "    ")
    print(line, flush=True)
