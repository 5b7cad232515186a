"""`mesh dashboard`: serves a web page about live and past jobs, or saves one job's as a file."""

import argparse
import asyncio
from pathlib import Path

import grpc

from mesh_client.cli import connect, past
from mesh_server.history.reader import History, list_jobs


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("dashboard", _dashboard, help="show live and past jobs in a web page")
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--job", metavar="ID", help="by default the latest, a running one first")
    job.add_argument("--last", action="store_true", help="the job that started last")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--port", type=_port, default=0, help="by default, any that is free")
    how.add_argument("--export", type=Path, metavar="FILE", help="save the page instead")
    parser.set_defaults(address=None, credentials=None)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text} is not a port from 0 to 65535")
    return int(text)


def _dashboard(options: argparse.Namespace) -> None:
    # Imported here, so that no other command pays for it.
    from mesh_client.dashboard import export, questions, server

    chosen = past.history_of(options).job().id if options.job or options.last else None
    if options.export:
        job = chosen or questions.default_job(list_jobs())
        history = History.of(job) if job else History.last()  # That raises, and says why.
        options.export.write_text(export.exported_page(history), encoding="utf-8")
        print(f"Saved job {job} as {options.export}")
    else:
        asyncio.run(
            server.serve(questions.Questions(chosen, _open_channel), options.port, _announce)
        )


def _open_channel(job: str) -> grpc.Channel:
    return connect.open_channel(argparse.Namespace(job=job, address=None, credentials=None))


def _announce(url: str) -> None:
    print(f"Open {url}\nPress Ctrl-C to stop.", flush=True)
