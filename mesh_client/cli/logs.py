"""`mesh logs`: prints the output of a job's procs, or lists their log files."""

import argparse
import json
import re
from collections.abc import Iterable, Iterator

from debugger.interruptible import read_stream
from mesh_api.v1 import logs_pb2_grpc
from mesh_api.v1.logs_pb2 import ListFilesRequest, LogFile, StreamRequest, Writing
from mesh_client.cli import past, submitted
from mesh_client.cli.connect import AddCommand, add_job_options, open_channel
from mesh_client.controller.printer import Tagger, skip_notice
from mesh_server.history.reader import History
from mesh_server.model.ranks import parse_ranks


def add_commands(add_command: AddCommand) -> None:
    logs = add_command("logs", _logs, help="show what procs have written")
    logs.add_argument("mesh", nargs="?", default="", metavar="MESH", help="a name or an id")
    mode = logs.add_mutually_exclusive_group()
    mode.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    mode.add_argument("--files", action="store_true", help="list the procs' files instead")
    logs.add_argument("--ranks", type=_ranks, default=[], help="such as 3 or 0,4-7")
    logs.add_argument("--json", action="store_true", help="print a JSON object on each line")
    add_job_options(logs, past=True)


def _ranks(text: str) -> list[int]:
    try:
        return parse_ranks(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _logs(options: argparse.Namespace) -> None:
    past.resolve_last(options)
    is_about_procs = options.mesh or options.ranks or options.files or options.json
    if not is_about_procs and (submission := submitted.find(options)):
        submitted.print_output(submission, follow=options.follow)
        return
    if history := past.ended_history(options):
        recorded = _recorded_output(history, options)
        for text in map(_json_lines, recorded) if options.json else _tagged(recorded):
            print(text, end="", flush=options.follow)
        return
    with open_channel(options) as channel:
        stub = logs_pb2_grpc.LogsStub(channel)
        if options.files:
            listing = stub.ListFiles(ListFilesRequest(mesh=options.mesh, ranks=options.ranks))
            texts: Iterable[str] = (_file_line(each, options.json) for each in listing.files)
        else:
            request = StreamRequest(mesh=options.mesh, ranks=options.ranks, follow=options.follow)
            responses = read_stream(stub.Stream(request))
            writings = (each for response in responses for each in response.writings)
            texts = map(_json_lines, writings) if options.json else _tagged(writings)
        for text in texts:
            print(text, end="", flush=True)


def _recorded_output(history: History, options: argparse.Namespace) -> Iterator[Writing]:
    if options.files:
        raise ValueError("--files needs a running job; without it, the history's output is shown")
    meshes = history.meshes()
    chosen = {mesh.proc_mesh for mesh in meshes if options.mesh in (mesh.name, str(mesh.id))}
    if options.mesh and not chosen:
        names = ", ".join(sorted({mesh.name for mesh in meshes if mesh.HasField("owner")}))
        raise LookupError(f"the job has no mesh called {options.mesh!r}; it has {names or 'none'}")
    shown = 0
    for _ in past.readings(history, follow=options.follow):
        for number, writing in history.output(chosen, options.ranks, after=shown):
            shown = number
            yield writing


def _tagged(writings: Iterable[Writing]) -> Iterator[str]:
    tagger = Tagger()
    for writing in writings:
        if writing.skipped:
            yield tagger.end_line() + skip_notice(writing)
        yield tagger.text_of(writing)
    yield tagger.end_line()


def _json_lines(writing: Writing) -> str:
    facts = {
        "time": writing.time,
        "mesh": writing.mesh_name,
        "mesh_id": writing.mesh,
        "rank": writing.ranks[0],
        "stream": "stdout" if writing.descriptor == 1 else "stderr",
    }
    records: list[dict[str, object]] = [{"skipped": writing.skipped}] if writing.skipped else []
    records += [{"text": line} for line in re.findall(r".*\n|.+", writing.text)]
    return "".join(json.dumps(facts | record) + "\n" for record in records)


def _file_line(file: LogFile, as_json: bool) -> str:
    if not as_json:
        return f"[{file.mesh_name} {file.proc.rank}] {file.host}: {file.path}\n"
    facts = {"mesh": file.mesh_name, "mesh_id": file.proc.mesh, "rank": file.proc.rank}
    where = {"generation": file.proc.generation, "host": file.host, "path": file.path}
    return json.dumps(facts | where) + "\n"
