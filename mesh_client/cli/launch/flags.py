"""torchrun's flags, in both their spellings and as `PET_*` variables."""

import argparse
from collections.abc import Mapping
from typing import NamedTuple


class _Flag(NamedTuple):
    name: str
    metavar: str
    """Empty for a switch, which takes no value."""
    help: str = argparse.SUPPRESS
    aliases: tuple[str, ...] = ()


_FLAGS = (
    _Flag("nproc-per-node", "N", "ranks on each host: a number, auto, cpu or gpu", ("--nproc",)),
    _Flag("nnodes", "N|MIN:MAX", "how many of the hosts to use (default: all)", ("--nnode",)),
    _Flag("max-restarts", "N", "how often to start all ranks again after a failure"),
    _Flag("module", "", "SCRIPT names a module", ("-m",)),
    _Flag("no-python", "", "SCRIPT is any program"),
    _Flag("master-addr", "HOST", "the first host's address, as the others reach it"),
    _Flag("master-port", "PORT", "the port of the ranks' store (default: a free one)"),
    _Flag("log-dir", "DIR", "where --redirects and --tee write"),
    _Flag("redirects", "STREAMS", "to files only: 1 is stdout, 2 stderr, 3 both", ("-r",)),
    _Flag("tee", "STREAMS", "to files, and shown with each line's rank", ("-t",)),
    _Flag("local-ranks-filter", "RANKS", "show only the output of these local ranks"),
    _Flag("signals-to-handle", "NAMES", "the signals that end the run"),
    _Flag("shutdown-timeout", "SECONDS", "how long signalled ranks have to exit (default: 30)"),
    _Flag("role", "NAME"),
    _Flag("virtual-local-rank", ""),
    _Flag("run-path", ""),
    _Flag("standalone", ""),
    _Flag("node-rank", "N"),
    _Flag("local-addr", "HOST"),
    _Flag("rdzv-backend", "NAME"),
    _Flag("rdzv-endpoint", "HOST:PORT"),
    _Flag("rdzv-id", "ID"),
    _Flag("rdzv-conf", "SETTINGS"),
    _Flag("monitor-interval", "SECONDS"),
    _Flag("start-method", "NAME"),
    _Flag("event-log-handler", "NAME"),
    _Flag("logs-specs", "NAME"),
    _Flag("numa-binding", "MODE"),
    _Flag("duplicate-stdout-filters", "WORDS"),
    _Flag("duplicate-stderr-filters", "WORDS"),
)
_WITHOUT_VARIABLE = ("logs-specs", "numa-binding")


class Given(NamedTuple):
    """A flag's value, and how the user wrote it: "--nnodes=2" or "PET_NNODES=2"."""

    value: str
    spelling: str


def add_to(parser: argparse.ArgumentParser) -> None:
    """Add every flag. Those without a help text are accepted, and not listed."""
    for flag in _FLAGS:
        names = [f"--{flag.name}", f"--{flag.name.replace('-', '_')}", *flag.aliases]
        if flag.metavar:
            parser.add_argument(*dict.fromkeys(names), metavar=flag.metavar, help=flag.help)
        else:
            parser.add_argument(
                *dict.fromkeys(names), action="store_const", const="1", help=flag.help
            )


def read(options: argparse.Namespace, env: Mapping[str, str]) -> dict[str, Given]:
    """Return the flags that are set, by name. The command line overrides the variables."""
    found = {}
    for flag in _FLAGS:
        key = flag.name.replace("-", "_")
        variable = "" if flag.name in _WITHOUT_VARIABLE else f"PET_{key.upper()}"
        if (value := getattr(options, key)) is not None:
            given = Given(value.strip(), f"--{flag.name}" + (f"={value}" if flag.metavar else ""))
        else:
            value = env.get(variable, "")
            given = Given(value.strip(), f"{variable}={value}")
        if given.value and (flag.metavar or _is_on(given)):
            found[flag.name] = given
    return found


def _is_on(switch: Given) -> bool:
    if not switch.value.isdecimal():
        raise ValueError(f"{switch.spelling} must be 0 or 1")
    return bool(int(switch.value))
