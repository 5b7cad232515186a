"""`mesh host`, which runs a host agent, and `mesh credentials`, which makes its secrets."""

import argparse
import os
import sys
from pathlib import Path

from mesh_client.cli.connect import AddCommand
from mesh_server.model.address import Address
from mesh_server.transport.grpc.credentials import FILE_NAME, Credentials


def add_commands(add_command: AddCommand) -> None:
    host = add_command("host", _host, help="run a host agent")
    host.add_argument("--listen", required=True, metavar="ADDR", help="HOST:PORT; port 0 picks one")
    host.add_argument(
        "--bulk-port", type=int, default=0, metavar="PORT", help="for large transfers; 0 picks one"
    )
    trust = host.add_mutually_exclusive_group()
    trust.add_argument(
        "--credentials", metavar="DIR", help="made by `mesh credentials`; - reads them from stdin"
    )
    trust.add_argument("--insecure", action="store_true", help="let anyone who connects run code")
    lifetime = host.add_mutually_exclusive_group()
    lifetime.add_argument("--until-eof", action="store_true", help="exit when stdin is closed")
    lifetime.add_argument(
        "--detach", action="store_true", help="go to the background once listening"
    )

    credentials = add_command("credentials", _credentials, help="make a token and certificates")
    credentials.add_argument("directory", metavar="DIR")


def _host(options: argparse.Namespace) -> int:
    from mesh_client.meshes.host_agent import serve  # Late, so that other commands start faster.

    credentials = _read_credentials(options)
    listening = None
    if options.detach:
        ready, listening = os.pipe()
        if child := os.fork():
            os.close(listening)
            return 0 if os.read(ready, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.close(ready)
        os.setsid()
    return serve(
        options.listen,
        credentials,
        insecure=options.insecure,
        bulk_port=options.bulk_port,
        on_listening=lambda address: _announce(address, listening),
        lifeline=sys.stdin.fileno() if options.until_eof else None,
    )


def _read_credentials(options: argparse.Namespace) -> Credentials | None:
    if options.credentials != "-":
        return None if options.credentials is None else Credentials.load(options.credentials)
    if options.until_eof:
        raise ValueError("--credentials - reads stdin to its end, so it rules out --until-eof")
    try:
        return Credentials.from_json(sys.stdin.buffer.read())
    except ValueError as error:
        raise ValueError(f"cannot use the credentials on stdin: {error}") from None


def _announce(address: Address, parent: int | None) -> None:
    """Print the host agent's address. With `--detach`, `parent` is a pipe to the waiting parent.

    A detached host agent then closes its standard streams, which ssh would otherwise wait for, and
    tells its parent to exit.
    """
    print(f"listening on {address}", flush=True)
    if parent is None:
        return
    from mesh_client.job import detached

    print(detached.announcement(os.getpid()), flush=True)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    os.close(nothing)
    os.write(parent, b"!")
    os.close(parent)


def _credentials(options: argparse.Namespace) -> None:
    from mesh_server.transport.grpc import certificates  # Slow to import.

    _keep_out_of_git(Path(options.directory))
    try:
        path = certificates.new_credentials().save(options.directory)
    except FileExistsError as error:
        raise ValueError(f"{error.filename} exists already, and was left as it is") from None
    print(f"wrote {path}; copy it to every host, and keep it as secret as an SSH key")


def _keep_out_of_git(directory: Path) -> None:
    """Have git ignore `directory`, or only the credentials if it has other uses too."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    is_shared = directory.samefile(".") or set(os.listdir(directory)) - {FILE_NAME}
    pattern = f"/{FILE_NAME}".encode() if is_shared else b"*"
    file = directory / ".gitignore"
    text = file.read_bytes() if file.exists() else b""
    if text.splitlines()[-1:] not in ([pattern], [b"*"]):
        with file.open("ab") as output:
            output.write((b"\n" if text[-1:] not in b"\n" else b"") + pattern + b"\n")
