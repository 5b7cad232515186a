"""Starts and ends host agents that outlive their parent, as `mesh host --detach` runs them."""

import re
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypedDict, TypeVar

from mesh_server.host.processes.linux import start_time_of as start_time_of
from mesh_server.host.processes.signals import GONE_SECONDS
from mesh_server.model.address import Address

_AT_ONCE = 8
"""By default an sshd, such as a jump host's, refuses more than ten logins at a time."""

_ANNOUNCEMENT = re.compile(r"listening on \S+:(\d+)\ndetached as process (\d+), born at (\d+)\n")

_ALIVE_FUNCTION = """\
alive() {{
    set -- $(sed 's/.*) //' /proc/{pid}/stat 2>/dev/null)
    [ "$1" != Z ] && [ "${{20}}" = {birth} ]
}}
"""

_KILL_SCRIPT = """\
for signal in TERM KILL; do
    alive && kill -s $signal {pid}
    tries={tries}
    while alive && [ $((tries -= 1)) -gt 0 ]; do sleep 0.05; done
done
! alive
"""

Item = TypeVar("Item")


class HostAgent(TypedDict):
    """A detached host agent, as a saved job records it.

    `birth` is its start time, which distinguishes it from a later process with the same `pid`.
    """

    address: str
    pid: int
    birth: int


def announcement(pid: int) -> str:
    """Return the line that a detached host agent prints after its address."""
    return f"detached as process {pid}, born at {start_time_of(pid)}"


def parse_announcement(result: subprocess.CompletedProcess[str], host: str, what: str) -> HostAgent:
    """Return the host agent that a command started on `host`, or raise with its output."""
    if not (match := _ANNOUNCEMENT.search(result.stdout)):
        raise failure(f"cannot start {what}", result)
    port, pid, birth = map(int, match.groups())
    return HostAgent(address=str(Address(host, port)), pid=pid, birth=birth)


def failure(what: str, result: subprocess.CompletedProcess[str]) -> RuntimeError:
    """Return an error that quotes the output of a failed command."""
    output = result.stderr.strip() or result.stdout.strip()
    return RuntimeError(f"{what}: {output or f'it exited with code {result.returncode}'}")


def alive_function(agent: HostAgent) -> str:
    """Return the shell function `alive`, which succeeds on the agent's machine while it runs."""
    return _ALIVE_FUNCTION.format(pid=int(agent["pid"]), birth=int(agent["birth"]))


def end(agent: HostAgent, what: str, shell: Sequence[str] = ("sh",)) -> None:
    """Send SIGTERM, and later SIGKILL, from `shell`. Raises if the process lives on."""
    kill = _KILL_SCRIPT.format(pid=int(agent["pid"]), tries=int(GONE_SECONDS * 20))
    if (result := run(shell, alive_function(agent) + kill)).returncode:
        raise failure(f"cannot end {what}", result)


def run(
    command: Sequence[str], script: str = "", env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a command with `script` as its input, and keep what it prints."""
    return subprocess.run(
        command,
        input=script,
        env=env,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        check=False,
    )


def start_all(
    targets: Sequence[Item],
    start: Callable[[Item], HostAgent],
    stop: Callable[[Item, HostAgent], None],
) -> list[HostAgent]:
    """Start a host agent for each target, in parallel. If one fails, end the others and raise."""
    starts: list[Future[HostAgent]] = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        try:
            starts.extend(pool.submit(start, target) for target in targets)
            return [each.result() for each in starts]
        except BaseException:
            for each in starts:
                each.cancel()
            for target, each in zip(targets, starts, strict=False):
                if not each.cancelled() and each.exception() is None:
                    pool.submit(stop, target, each.result())
            raise
