"""The entry point of a submitted Slurm job: a host agent that runs the script at once.

Its argument is the job's directory, which holds the credentials and the request.
"""

import gc
import sys
from pathlib import Path

from google.protobuf import json_format

from mesh_api.v1.submission_pb2 import StartRequest
from mesh_client.job.slurm_agent import announce
from mesh_client.meshes.host_agent import serve
from mesh_server.model.submission import parse_record
from mesh_server.transport.grpc.credentials import Credentials

REQUEST_FILE = "request.json"
PORT_FILE = "script.port"


def main(directory: Path) -> int:
    """Serve until the script has ended, and return its exit status."""
    path = directory / REQUEST_FILE
    request = parse_record(path.read_bytes(), path, {"start": dict})["start"]
    return serve(
        "*:0",
        Credentials.load(directory),
        on_listening=lambda address: announce(address, str(directory), Path(PORT_FILE).stem),
        submission=json_format.ParseDict(request, StartRequest()),
    )


if __name__ == "__main__":
    gc.enable()
    sys.exit(main(Path(sys.argv[1])))
