"""Fixtures for tests that start procs. Each file gets a job of its own, which must leak nothing."""

import gc
import importlib
import os
import re
import shutil
import signal
import tempfile
import threading

import psutil
import pytest

import mesh_client
from mesh_client.calls.collectors import Collector
from mesh_client.controller import root
from mesh_client.meshes import launch_options
from mesh_server.transport.bulk import segments
from support import WAIT, eventually
from support.histories import doctor, state_home  # noqa: F401 (fixtures)
from support.scripts import run  # noqa: F401 (a fixture)

# OpenMP's idle threads would spin on the cores that other tests, and other hosts' procs, need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# No job of the tests may write its history to the real home.
os.environ["XDG_STATE_HOME"] = _state_home = tempfile.mkdtemp(prefix="mesh-test-state-")
os.environ.pop("MESH_HISTORY", None)

# A run in the background would otherwise pass an ignored SIGINT on to its host agents.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

_PROCESS_THREADS = ("mesh-io",)

# What these files check does not depend on the links, so one transport is enough for them.
_RUN_ONCE = re.compile(
    r"test_(chaos|command|debugger|distributed_tensors|docs|dtensors|fault_tolerant_ddp|grpcurl_docs"
    r"|stream_torch_modes|dashboard|doctor|history"
    r"|install|job_config|jobs|kubernetes|launcher|launching|logs|nixl|notebook|rdma_tensors|reload"
    r"|editor|grpo|run|scale|sim|sites|slurm|ssh|telemetry|tensor_eager|tensor_operators|testing"
    r"|spares|workspace|preload|store|store_dtensors|store_hosts|guests|submit"
    r"|allocators|devices|monarch|script_code|surroundings|worlds)"
)

# `make test` leaves these files, and the folders `cluster` and `chaos`, to `make test-all`.
_SLOW = re.compile(
    r"test_(benchmarks|command|deadlocks|debugger|distributed_tensors|docs|dtensors|endings|exit"
    r"|fault_tolerant_ddp|install|launcher|launching|limits|monarch|notebook|grpo|pool|run|script_code"
    r"|editor|signals|sim|surroundings|tensor_operators|train_ddp|unseen_errors|worlds|preload"
    r"|dashboard|doctor|history"
    r"|store|store_dtensors|guests|submit)"
)

# Workers take files in order. These go first, so that none is left running alone at the end.
_LONGEST = re.compile(
    r"test_(chaos|docs|doctor|draining|endings|exit|fault_tolerant_ddp|hosts|install|interrupts|kubernetes"
    r"|logs|network|payloads|rdma|signals|sim|slurm|supervision|surroundings|tensor"
    r"|dashboard|spares|submit|tensor_operators|train_fsdp)"
)


def pytest_unconfigure():
    shutil.rmtree(_state_home, ignore_errors=True)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not _LONGEST.fullmatch(item.path.stem))
    for item in items:
        if _SLOW.fullmatch(item.path.stem) or item.path.parent.name in ("cluster", "chaos"):
            item.add_marker(pytest.mark.slow)
        if {"job", "run"} & set(item.fixturenames) and not _RUN_ONCE.fullmatch(item.path.stem):
            item.add_marker(pytest.mark.procs)


def _holdings():
    gc.collect()
    segments.trim(0)
    me = psutil.Process()
    threads = {each for each in threading.enumerate() if each.name not in _PROCESS_THREADS}
    return {"children": set(me.children(recursive=True)), "threads": threads}, me.num_fds()


@pytest.fixture(scope="session")
def _warmed_up():
    """The I/O loop, gRPC and CUDA keep threads and descriptors as long as the process lives."""
    torch = os.path.exists("/dev/nvidiactl") and importlib.import_module("torch")
    if torch and torch.cuda.is_available():
        torch.ones(1).pin_memory().cuda().add(1).cpu()
    mesh_client.this_host()
    mesh_client.shutdown_context().get(WAIT)


@pytest.fixture(scope="module")
def job(_warmed_up, request):
    """The unhandled failures of this file's job, which would otherwise end the run."""
    before, descriptors = _holdings()
    unhandled = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mesh_client, "unhandled_fault_hook", unhandled.append)
        patch.setattr(root, "_status_of_loss", 0)  # So that a job cannot set pytest's status.
        patch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
        # Collection imports torch for other files, which would cost every job a slow template.
        patch.setattr(launch_options, "uses_torch", lambda: "torch" in vars(request.module))
        yield unhandled
        mesh_client.shutdown_context().get(WAIT)
    for kind, allowed in before.items():
        eventually(lambda kind=kind, allowed=allowed: _holdings()[0][kind] <= allowed, 10)
    eventually(lambda: _holdings()[1] <= descriptors, 10)


@pytest.fixture
def faults(job):
    """The list of this test's unhandled failures. A test that has any must ask for it."""
    job.clear()
    yield job
    job.clear()


@pytest.fixture
def start_clock(monkeypatch):
    """Holds a call's deadline back. `start_clock(silent)` lets it run once only that many ranks
    have yet to answer, so that the others are in time however busy the machine is."""
    held, expire_in = [], Collector.expire_in
    monkeypatch.setattr(Collector, "expire_in", lambda *arguments: held.append(arguments))

    def start_clock(silent):
        call, *times = held.pop()
        eventually(lambda: len(call.waiting) == silent)
        expire_in(call, *times)

    return start_clock


@pytest.fixture
def new_procs(job, request):
    """`this_host().spawn_procs`, with each mesh stopped when the test ends."""
    made = []

    def new_procs(*args, **kwargs):
        made.append(mesh_client.this_host().spawn_procs(*args, **kwargs))
        return made[-1]

    if "faults" in request.fixturenames:
        request.getfixturevalue("faults")
    yield new_procs
    while made:
        made.pop().stop(timeout=2).get(WAIT)
    if "faults" not in request.fixturenames:
        unexpected, job[:] = [failure.report() for failure in job], []
        assert unexpected == []
