"""`mesh stacks`: prints the Python stacks of a job's ranks, with equal ones grouped."""

import argparse
import itertools
from collections.abc import Iterator, Sequence

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client.cli import connect, display
from mesh_server.model import failures

_PLACES_SHOWN = 2


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("stacks", _stacks, help="show where every rank is in its code")
    parser.add_argument("mesh", nargs="?", default="", help="a name or id; by default, every mesh")
    connect.add_job_options(parser, json=True)


def _stacks(options: argparse.Namespace) -> None:
    with connect.open_channel(options) as channel:
        request = api.GetStacksRequest(mesh=options.mesh)
        groups = InspectionStub(channel).GetStacks(request, timeout=connect.ANSWER_SECONDS).groups
    if options.json:
        display.print_json(list(map(display.plain, groups)))
    else:
        meshes = itertools.groupby(groups, lambda group: group.mesh)
        print("\n\n".join("\n".join(_mesh_lines(list(alike))) for _, alike in meshes))


def _mesh_lines(groups: Sequence[api.StackGroup]) -> Iterator[str]:
    first = groups[0]
    yield f"procs {first.name!r}, outside actors" if first.of_procs else f"actors {first.name!r}"
    everyone = {place.rank for group in groups for place in group.ranks}
    usual = {place.rank for place in first.ranks}
    for group in groups:
        is_odd = 2 * len(usual) > len(everyone) and usual.isdisjoint(p.rank for p in group.ranks)
        yield f"  {_title(group)}{'   <-- differs from most' if is_odd else ''}"
        for frame in group.frames:
            yield f'    File "{frame.file}", line {frame.line}, in {frame.function}'
            if frame.code:
                yield f"      {frame.code}"


def _title(group: api.StackGroup) -> str:
    who = failures.name_ranks(place.rank for place in group.ranks)
    if len(group.ranks) <= _PLACES_SHOWN:
        places = [failures.name_place(p.coordinates, p.host, p.pid) for p in group.ranks]
        who += failures.name_places(places)
    what = display.state_word(group.state)
    if group.endpoint:
        what += f" {group.endpoint}()"
    if group.detail:
        what += f" ({group.detail})"
    elif group.tool:
        what += f", seen by {group.tool}" + ("" if group.frames else ": idle, or in an await")
    elif group.of_procs and not group.frames and group.state == api.CONDITION_RUNNING:
        what = "idle"
    return f"{who}: {what}"
