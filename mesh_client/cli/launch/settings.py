"""What torchrun's flags mean here. No I/O: a flag is honoured, has no effect, or is refused."""

import math
import re
import signal
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mesh_client.cli.launch.flags import Given
from mesh_client.cli.launch.output import OutputSettings, Streams
from mesh_client.cli.launch.program import Program
from mesh_server.host.processes import signals

T = TypeVar("T")
Default = TypeVar("Default")

_ENDING = frozenset({*signals.ENDING, signal.SIGINT, signal.SIGQUIT})
_ONE_LAUNCHER = (
    "mesh run starts the ranks of every host itself. Name the hosts in a table [hosts.NAME] of "
    "mesh.toml, and run it once, with --hosts NAME"
)
_NO_FILTERED_COPY = "use --tee with --log-dir, and grep the files"
_REFUSED = {
    "numa-binding": "run a script that calls numactl for its $LOCAL_RANK, with --no-python",
    "logs-specs": "use --log-dir, --redirects and --tee",
    "event-log-handler": "`mesh events --json` gives the run's events",
    "duplicate-stdout-filters": _NO_FILTERED_COPY,
    "duplicate-stderr-filters": _NO_FILTERED_COPY,
}
_DEFAULTS_OF_REFUSED = {"logs-specs": "default", "event-log-handler": "null"}


@dataclass(frozen=True)
class Settings:
    """One run of a program on many ranks."""

    program: Program
    ranks_per_host: int | str
    """A number, or "auto", "cpu" or "gpu"."""
    fewest_hosts: int
    most_hosts: int | None
    max_restarts: int
    master_addr: str | None
    master_port: int | None
    run_id: str
    role: str
    has_virtual_local_rank: bool
    ending_signals: frozenset[signal.Signals]
    shutdown_seconds: float
    output: OutputSettings


def read(
    given: Mapping[str, Given], words: Sequence[str], env: Mapping[str, str], *, has_hosts: bool
) -> Settings:
    """Return the settings for `words`, a script and its arguments.

    Raises:
        ValueError: A flag is malformed, or cannot be honoured. The message says what to do.
    """

    def get(name: str, parse: Callable[[str], T], default: Default) -> T | Default:
        try:
            return parse(given[name].value) if name in given else default
        except ValueError as error:
            raise ValueError(f"{given[name].spelling}: {error}") from None

    for name, advice in _REFUSED.items():
        if name in given and given[name].value != _DEFAULTS_OF_REFUSED.get(name):
            raise ValueError(f"{given[name].spelling} is not supported; {advice}")
    fewest, most = get("nnodes", _host_range, (1, None))
    # One of several launchers would otherwise train alone, as if it were the whole job.
    expects_others = fewest > 1 or ((most or 1) > 1 and "rdzv-endpoint" in given)
    if get("node-rank", _count, 0):
        raise ValueError(f"{given['node-rank'].spelling}: {_ONE_LAUNCHER}")
    if expects_others and not has_hosts:
        raise ValueError(f"{given['nnodes'].spelling}: {_ONE_LAUNCHER}")

    address, port = None, None
    if "standalone" not in given and get("rdzv-backend", str, "static") == "static":
        address, port = get("master-addr", _host, None), get("master-port", _port, None)
        address, port = get("rdzv-endpoint", _endpoint, (address, port))
    if timeout := env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        given = {"shutdown-timeout": Given(timeout, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"), **given}
    return Settings(
        program=_program(given, words, env),
        ranks_per_host=get("nproc-per-node", _ranks_per_host, 1),
        fewest_hosts=fewest,
        most_hosts=most,
        max_restarts=get("max-restarts", _count, 0),
        master_addr=address or get("local-addr", _host, None),
        master_port=port or None,
        run_id=get("rdzv-id", str, str(uuid.uuid4())),
        role=get("role", str, "default"),
        has_virtual_local_rank="virtual-local-rank" in given,
        ending_signals=_ENDING | get("signals-to-handle", _signals, _ENDING),
        shutdown_seconds=get("shutdown-timeout", _seconds, signals.GONE_SECONDS),
        output=OutputSettings(
            directory=get("log-dir", str, ""),
            redirected=get("redirects", _streams, Streams()),
            teed=get("tee", _streams, Streams()),
            shown=get("local-ranks-filter", lambda text: set(map(_count, text.split(","))), None),
            prefix=env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", ""),
        ),
    )


def count_ranks(wanted: int | str, cores: Sequence[int], gpus: Sequence[int]) -> int:
    """Return the ranks for each host, given every host's cores and GPUs. The smallest decides."""
    if isinstance(wanted, int):
        return wanted
    if wanted == "cpu" or (wanted == "auto" and not any(gpus)):
        return min(cores)
    if not all(gpus):
        where = f"{gpus.count(0)} of the {len(gpus)} hosts have" if any(gpus) else "there is"
        raise ValueError(f"--nproc-per-node={wanted}: {where} no GPU; give a number, or cpu")
    return min(gpus)


def _program(given: Mapping[str, Given], words: Sequence[str], env: Mapping[str, str]) -> Program:
    target, *arguments = words
    if "run-path" in given:
        return Program("script", target, arguments)
    if "no-python" not in given:
        kind = "module" if "module" in given else "script"
        return Program(kind, target, arguments, env.get("PYTHON_EXEC", ""))
    if "module" in given:
        raise ValueError("--no-python runs a program and -m a Python module: leave one out")
    return Program("command", target, arguments)


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 <= (seconds := float(text)) < math.inf:
        raise ValueError("it must be a number of seconds from 0 up")
    return seconds


def _ranks_per_host(text: str) -> int | str:
    if text.lower() in ("auto", "cpu", "gpu"):
        return text.lower()
    if not (text.isdecimal() and int(text)):
        raise ValueError(f"it must be auto, cpu, gpu or at least 1, not {text}")
    return int(text)


def _host_range(text: str) -> tuple[int, int | None]:
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text)
    if not (match and 0 < int(match[1]) <= int(match[2] or match[1])):
        raise ValueError("it must be a number of hosts from 1 up, or MIN:MAX")
    return int(match[1]), int(match[2] or match[1])


def _host(text: str) -> str:
    return text.removeprefix("[").removesuffix("]")


def _port(text: str) -> int:
    if (port := _count(text)) > 65535:
        raise ValueError("a port is at most 65535")
    return port


def _endpoint(text: str) -> tuple[str | None, int | None]:
    if not (match := re.fullmatch(r"(\[.+\]|[^:]+)(?::(\d+))?", text)):
        raise ValueError("it must be HOST or HOST:PORT")
    return _host(match[1]), _port(match[2]) if match[2] else None


def _signals(text: str) -> frozenset[signal.Signals]:
    names = {f"SIG{name.strip().upper().removeprefix('SIG')}" for name in text.split(",") if name}
    if unknown := names - (signal.Signals.__members__.keys() - {"SIGKILL", "SIGSTOP"}):
        raise ValueError(f"{min(unknown)} is no signal that a program can handle")
    return frozenset(signal.Signals[name] for name in names)


def _streams(text: str) -> Streams:
    if re.fullmatch(r"[0-3]", text):
        return Streams(everywhere=int(text))
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise ValueError("it must be 1 (stdout), 2 (stderr), 3 (both), or by local rank: 0:1,1:3")
    pairs = (pair.split(":") for pair in text.split(","))
    return Streams(by_local_rank={int(rank): int(streams) for rank, streams in pairs})
