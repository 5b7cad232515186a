"""The actor that turns a proc into one rank of a run."""

import logging
import multiprocessing.process
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mesh_client.actors.actor import Actor, endpoint
from mesh_client.calls.scope import here
from mesh_client.cli.launch import stdin
from mesh_client.cli.launch.program import Program, run_program
from mesh_client.cli.launch.sources import Directory
from mesh_client.meshes.spawn_callbacks import get_active_proc_meshes
from mesh_server.devices import current, visible
from mesh_server.host.processes import default_actions
from mesh_server.host.processes.interpreter_exit import exit_proc


class RankInfo(NamedTuple):
    """What the launcher needs to know of a rank before its program starts."""

    pid: int
    master_addr: str
    master_port: int
    stdin_socket: str


class ScriptRank(Actor):
    """Runs a program. It must be its proc's first actor, which gets the main thread."""

    @endpoint
    def prepare(
        self, directory: Directory, ending_signals: Sequence[int], *, shares_stdin: bool
    ) -> RankInfo:
        """Undo what sets a proc apart from a fresh interpreter. torchrun's variables are set."""
        directory.enter()
        vars(multiprocessing.process)["ORIGINAL_DIR"] = os.getcwd()
        default_actions.give_back(ending_signals)
        current.assign_device(0)  # A torchrun script chooses its GPU itself.
        logging.root.setLevel(logging.WARNING)
        if logging.lastResort:
            logging.lastResort.setLevel(logging.WARNING)
            logging.lastResort.setFormatter(None)
        self._stdin = stdin.Receiver() if shares_stdin else None
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return RankInfo(os.getpid(), address, port, self._stdin.path if self._stdin else "")

    @endpoint
    def run(
        self,
        program: Program,
        variables: Mapping[str, str],
        forwarded_signals: Sequence[int],
        *,
        error_file: str,
        has_virtual_local_rank: bool,
    ) -> None:
        """Run the program, and exit with its status. It returns only if the mesh is stopped."""
        local_rank = os.environ["LOCAL_RANK"]
        os.environ.update(variables)
        has_directory = os.path.isdir(os.path.dirname(error_file))
        os.environ["TORCHELASTIC_ERROR_FILE"] = error_file if has_directory else ""
        if has_virtual_local_rank:
            os.environ.update({"LOCAL_RANK": "0", visible.VISIBLE_VARIABLE: _gpu(int(local_rank))})
        if self._stdin:
            self._stdin.receive()
        actor, pid = here().actor, os.getpid()
        status = run_program(program.for_rank(local_rank), forwarded_signals)
        if os.getpid() != pid:  # The program has forked, and this is the child.
            exit_proc(status)
        if not (actor and actor.mailbox.refusal):
            exit_proc(status, (lambda: None) if status else _finish_own_meshes)


def _finish_own_meshes() -> None:
    """Let the meshes that the program has spawned finish their work, as a script's end does."""
    for procs in reversed(get_active_proc_meshes()):
        procs.stop().exception()


def _gpu(local_rank: int) -> str:
    if visible.VISIBLE_VARIABLE not in os.environ:
        return str(local_rank)
    if local_rank >= len(gpus := visible.visible_gpus()):
        raise ValueError(f"--virtual-local-rank: local rank {local_rank} has no GPU among {gpus}")
    return gpus[local_rank]
