"""`mesh host` and `mesh credentials`."""

import argparse
import importlib
import sys

from mesh_client.cli.connect import Commands
from mesh_server.model.address import Address
from mesh_server.transport.credentials import Credentials


def add_commands(commands: Commands) -> None:
    """Add the commands that set machines up."""
    host = commands.add_parser("host", help="run a host agent")
    host.add_argument("--listen", required=True, metavar="ADDR", help="HOST:PORT; port 0 picks one")
    trust = host.add_mutually_exclusive_group()
    trust.add_argument("--credentials", metavar="DIR", help="made by `mesh credentials`")
    trust.add_argument("--insecure", action="store_true", help="let anyone who connects run code")
    host.add_argument("--until-eof", action="store_true", help="exit when stdin is closed")
    host.set_defaults(run=_host)

    credentials = commands.add_parser("credentials", help="make a token and certificates")
    credentials.add_argument("directory", metavar="DIR")
    credentials.set_defaults(run=_credentials)


def _host(options: argparse.Namespace) -> None:
    hosting = importlib.import_module("mesh_client.hosting")  # Other commands start without it.
    hosting.serve(
        Address.parse(options.listen),
        None if options.credentials is None else Credentials.load(options.credentials),
        insecure=options.insecure,
        on_listening=lambda address: print(f"listening on {address}", flush=True),
        lifeline=sys.stdin.fileno() if options.until_eof else None,
    )


def _credentials(options: argparse.Namespace) -> None:
    certificates = importlib.import_module("mesh_server.transport.certificates")
    try:
        path = certificates.new_credentials().save(options.directory)
    except FileExistsError as error:
        raise ValueError(f"{error.filename} exists already, and was left as it is") from None
    print(f"wrote {path}; copy it to every host, and keep it as secret as an SSH key")
