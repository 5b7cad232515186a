"""Reads a process's CPU use, memory and stacks from outside it. Every function here blocks."""

import concurrent.futures
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from mesh_api.v1.inspection_pb2 import ProcessFinding, ThreadStack
from mesh_server.agent.stacks import DUMP_SIGNAL, StackEntry, dump_name, user_stack
from mesh_server.model.failures import printable

_SAMPLE_SECONDS = 0.2
_SPY_SECONDS = 2.0
_DUMP_SECONDS = 1.0
_QUIET_SECONDS = 0.04  # A dump has no end mark, so it is over when it stops growing.
_AT_ONCE = 16

_THREAD = re.compile(r"^(?:Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)

_taking_stacks = threading.Lock()  # Two requests at once would mix their dumps in one file.


class _NoStacksError(Exception):
    """A tool could not take a process's stacks."""


def measure(pids: Sequence[int]) -> list[ProcessFinding]:
    """Return the CPU and memory of those processes that still exist."""
    processes, findings = [], []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(pid))
            processes[-1].cpu_percent()
    time.sleep(_SAMPLE_SECONDS)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            finding = _basic_finding(process)
            finding.cpu_percent = process.cpu_percent()
            findings.append(finding)
    return findings


def take_stacks(pids: Sequence[int]) -> list[ProcessFinding]:
    """Return the stacks of processes that cannot answer, or why there are none."""
    with _taking_stacks, concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(_stacks_of, pids))


def read_stacks(pid: int) -> list[ThreadStack]:
    """Return a process's stacks if py-spy can read them. Unlike a signal, that disturbs nothing."""
    try:
        return [stack for stack in _by_py_spy(psutil.Process(pid)) if stack.frames]
    except (_NoStacksError, OSError, ValueError, LookupError, TypeError, psutil.Error):
        return []  # It reads a process that runs on, so it may also print nonsense.


def _basic_finding(process: psutil.Process) -> ProcessFinding:
    frozen = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return ProcessFinding(pid=process.pid, frozen=frozen, memory_bytes=process.memory_info().rss)


def _stacks_of(pid: int) -> ProcessFinding:
    try:
        process = psutil.Process(pid)
        finding = _basic_finding(process)
    except psutil.Error:
        return ProcessFinding(pid=pid, error="its process has gone")
    reasons = []
    for tool, take in (("py-spy", _by_py_spy), ("faulthandler", _by_faulthandler)):
        try:
            stacks = take(process)
        except (_NoStacksError, OSError, ValueError, psutil.Error) as error:
            reasons.append(f"{tool}: {error}")
        else:
            finding.tool = tool
            finding.stacks.extend(stack for stack in stacks if stack.frames)
            return finding
    finding.error = printable("; ".join(reasons))
    return finding


def _by_py_spy(process: psutil.Process) -> list[ThreadStack]:
    search = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if not (program := shutil.which("py-spy", path=search)):
        raise _NoStacksError("not installed")
    command = [program, "dump", "--json", "--nonblocking", "--pid", str(process.pid)]
    try:
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SPY_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _NoStacksError(f"no answer within {_SPY_SECONDS:g} s") from None
    if ended.returncode:
        raise _NoStacksError(ended.stderr.decode(errors="replace").strip().partition("\n")[0])
    return [
        user_stack(thread["thread_id"], list(map(_py_spy_entry, reversed(thread["frames"]))))
        for thread in json.loads(ended.stdout)
    ]


def _py_spy_entry(frame: dict[str, Any]) -> StackEntry:
    """Convert a py-spy frame. A method's class is dropped, as the other tools do not give it."""
    return StackEntry(frame["filename"], frame["line"], frame["name"].rpartition(".")[2])


def _by_faulthandler(process: psutil.Process) -> list[ThreadStack]:
    if _basic_finding(process).frozen:
        raise _NoStacksError("a frozen process cannot handle a signal")
    dump = next(_dump_files(process.pid), None)
    if dump is None or not _catches_dump_signal(process.pid):  # The signal would kill it.
        raise _NoStacksError("the process has no handler for the signal")
    os.truncate(dump, 0)
    process.send_signal(DUMP_SIGNAL)
    threads = _THREAD.findall(_wait_for_dump(dump))
    return [user_stack(int(thread, 16), _entries_in(lines)) for thread, lines in threads]


def _entries_in(lines: str) -> list[StackEntry]:
    frames = reversed(_FRAME.findall(lines))
    return [
        StackEntry(file, int(line.strip("?") or 0), function) for file, line, function in frames
    ]


def _dump_files(pid: int) -> Iterator[Path]:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if descriptor.readlink().name.removesuffix(" (deleted)") == dump_name(pid):
                yield descriptor


def _catches_dump_signal(pid: int) -> bool:
    caught = re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    return bool(caught and int(caught[1], 16) >> (DUMP_SIGNAL - 1) & 1)


def _wait_for_dump(dump: Path) -> str:
    deadline, text = time.monotonic() + _DUMP_SECONDS, ""
    while time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        before, text = text, dump.read_text(errors="replace")
        if text == before and text.endswith("\n"):
            return text
    raise _NoStacksError(f"no answer within {_DUMP_SECONDS:g} s")
