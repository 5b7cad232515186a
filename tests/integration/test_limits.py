"""What a user sees past a limit, or out of descriptors, memory or threads. Only a job's own
processes are rationed, and each script goes on to use its job."""

import importlib
import os
import re
import resource
import textwrap
from pathlib import Path

import pytest

from mesh_server.host.processes import exit_messages
from mesh_server.model import descriptors, limits
from support import eventually
from support.loopback_agents import Agent

DOCUMENTED = {
    "Procs of one mesh on one host": "mesh_server.model.limits:MAX_PROCS_PER_HOST",
    "A mesh's name": "mesh_server.model.limits:MAX_NAME",
    "Ended meshes that remember why": "mesh_server.model.limits:REMEMBERED_ENDINGS",
    "Idle templates on a host": "mesh_server.host.processes.launcher:IDLE_TEMPLATES",
    "The path in `MESH_RUNTIME_DIR`": "mesh_server.model.job_directory:_LONGEST_PARENT",
    "One proc's messages in one mailbox": "mesh_server.model.limits:CREDIT_WINDOW",
    "What a message counts beyond its size": "mesh_server.model.limits:MESSAGE_OVERHEAD",
    "A message that travels inside its frame": "mesh_server.transport.codec:INLINE_LIMIT",
    "Blocks of shared memory that a process keeps": "mesh_server.transport.bulk.segments:POOL_SIZE",
    "An idle block of shared memory": "mesh_server.transport.bulk.segments:IDLE_SECONDS",
    "JSON arguments, and each rank's JSON result": "mesh_server.model.limits:MAX_JSON",
    "A frame": "mesh_server.model.limits:MAX_FRAME",
    "A gRPC message": "mesh_server.model.limits:MAX_RPC_MESSAGE",
    "A clean stop, for any message and each cleanup": "mesh_server.model.limits:FINISH_SECONDS",
    "A failed owner's meshes, for each message": "mesh_server.model.limits:STOP_SECONDS",
    "A stop, for a constructor that nothing needs": "mesh_server.model.limits:CONSTRUCTOR_SECONDS",
    "A full channel that nobody reads": "mesh_server.model.limits:STALL_SECONDS",
    "A cleanup after an error": "mesh_server.model.limits:CLEANUP_SECONDS",
    "Unread values in a channel": "mesh_server.model.limits:CREDIT_WINDOW",
    "Workspaces on a host": "mesh_server.host.workspace.placement:MAX_WORKSPACES",
    "A host agent's first answer": "mesh_server.model.limits:ATTACH_SECONDS",
    "A host's silence": "mesh_server.model.limits:LEASE_SECONDS",
    "A lost host that is needed again": "mesh_server.coordinator.remote_host:_RETURN_SECONDS",
    "A template's imports": "mesh_server.host.processes.template_handle:_START_SECONDS",
    "A blocked send": "mesh_server.agent.router:CREDIT_WARNING_SECONDS",
    "A broken link to a live proc": "mesh_server.agent.route_table:_VERDICT_SECONDS",
    "A script that runs on after an unhandled failure": (
        "mesh_client.controller.root:_UNWIND_SECONDS"
    ),
    "A buffer's read or write": "mesh_client.rdma.transfer:TIMEOUT",
    "A reload's wait for a busy actor": "mesh_client.workspace.reload.request:PATIENCE_SECONDS",
    "A job's answer to the `mesh` command": "mesh_client.cli.connect:ANSWER_SECONDS",
    "A request to Kubernetes": "mesh_client.job.kubernetes_api:_REQUEST_SECONDS",
    "A traceback in a failure report": "mesh_server.model.limits:MAX_DETAIL",
    "A dead proc's stderr in a report": "mesh_server.host.processes.exit_messages:_LAST_LINES",
    "Levels of owners in a report": "mesh_server.model.limits:MAX_CAUSES",
    "Different causes in a report": "mesh_server.model.failures:_GROUPS_SHOWN",
    "Events that wait for a monitor": "mesh_server.model.limits:EVENT_BYTES",
    "Output that waits for a reader": "mesh_server.host.logs.output:BACKLOG_BYTES",
    "A notebook cell's wait for output": "mesh_client.controller.printer:_CELL_SECONDS",
    "Guests of a job at once": "mesh_server.model.limits:MAX_GUESTS",
    "Submitted jobs that are remembered": "mesh_server.model.limits:KEPT_SUBMISSIONS",
    "A job's silence, for a guest on another machine": (
        "mesh_server.model.limits:GUEST_SILENCE_SECONDS"
    ),
    "The silence of a submitted script's host": "mesh_server.model.limits:LEADER_SILENCE_SECONDS",
    "A proc's log file": "mesh_server.host.logs.log_files:FILE_BYTES",
    "A host's log files without `MESH_LOG_DIR`": "mesh_server.host.logs.log_files:_DIRECTORY_BYTES",
    "Lines folded in a second": "mesh_server.coordinator.logs.folding:LINES_PER_SECOND",
    "The output of a debugger command": "debugger.pdb_stream:MAX_OUTPUT",
    "Frames of a stack in `mesh stacks`": "mesh_server.agent.stacks:_MOST_FRAMES",
    "An actor's running calls in `mesh status`": "mesh_client.debugging.inspection:_MAX_CALLS",
    "Overlapping spans on a timeline's track": "mesh_client.telemetry.rows:MAX_ROWS",
    "Spans that wait for the timeline": "mesh_client.telemetry.timeline:_MAX_WAITING",
    "Telemetry that waits to be recorded": "mesh_client.telemetry.backlog:_MAX_STEPS",
}
NO_LIMITS = {"MIB", "CHUNK", "CREDIT_STEP", "PROTOCOL_VERSION", "PYTHON_VERSION"}
PAGE = Path(__file__).parents[2] / "docs/reference/limits.md"

HELPERS = """
import contextlib, itertools, resource
import psutil

failures = []
mesh_client.unhandled_fault_hook = failures.append
MIB = 1 << 20

def attempt(work):
    try:
        say("gave", work())
    except Exception as error:
        say(type(error).__name__, *str(error).split())

def ration_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))

def hog():
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.dup(0))
    return held

def free(held):
    for descriptor in held:
        os.close(descriptor)

@contextlib.contextmanager
def short_of_memory(pid, room):
    before = resource.prlimit(pid, resource.RLIMIT_AS)
    limit = psutil.Process(pid).memory_info().vms + room
    resource.prlimit(pid, resource.RLIMIT_AS, (limit, before[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_AS, before)

def coordinator():
    return psutil.Process().children()[0]

def template():
    return coordinator().children()[0]

def until(condition):
    while not condition():
        threading.Event().wait(0.01)

def wait_for_procs(count):
    until(lambda: len(template().children()) == count)

class Holder(Runner):
    def __init__(self, value):
        pass

class AsyncRunner(Actor):
    @endpoint
    async def run(self, function):
        return function()
"""
USABLE = "\nsay('usable', start_runners(2).run.call(int).get().values())\n"


def check(run, source, *patterns, args=()):
    """Each line that the script says must match its pattern, and the job must work afterwards."""
    script = run(HELPERS + textwrap.dedent(source) + USABLE, *args)
    assert script.wait() == 0
    *lines, last = script.stdout.splitlines()
    assert last == "usable [0, 0]"
    for line, pattern in zip(lines, patterns, strict=True):
        assert re.search(pattern, line), line
    return script


def test_the_manual_gives_each_limit_as_the_code_has_it():
    units = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
    rows = re.findall(r"^\| (.+?) \| ([\d,]+) ?(\w*) \|", PAGE.read_text(), re.MULTILINE)
    stated = {title: int(n.replace(",", "")) * units.get(unit, 1) for title, n, unit in rows}
    places = {title: place.split(":") for title, place in DOCUMENTED.items()}
    assert stated == {
        title: getattr(importlib.import_module(module), name)
        for title, (module, name) in places.items()
    }
    shared = {name for module, name in places.values() if module == limits.__name__}
    assert shared == {name for name in vars(limits) if name.isupper()} - NO_LIMITS


def test_the_manual_gives_the_procs_that_1024_descriptors_hold():
    room = 1024 - 2 * descriptors.BASE
    near, far = room // descriptors.PER_PROC, room // (descriptors.PER_PROC + 1)
    text = " ".join(PAGE.read_text().split())
    assert f"{near} procs on the script's machine and {far} on each other host" in text


def test_a_mesh_past_the_host_agents_descriptors_is_refused_before_any_proc_starts(run):
    source = """
        ration_descriptors(100)
        attempt(lambda: this_host().spawn_procs({"gpus": 13}))
        say(len(template().children()))
        with this_host().spawn_procs({"gpus": 8}) as first:
            attempt(lambda: this_host().spawn_procs({"gpus": 5}))
            attempt(lambda: this_host().spawn_procs({"gpus": 4}).get().stop().get())
        say(failures)
    """
    refusal = r"RefusedError the host agent needs \d+ more file descriptors for {} procs.*ulimit -n"
    check(run, source, refusal.format(13), "^0$", refusal.format(5), "gave None", r"^\[\]$")


def test_a_host_that_is_short_of_descriptors_rolls_the_mesh_back_on_every_host(run):
    source = """
        hosts = mesh_client.attach_to_workers(workers=sys.argv[1:3]).get()
        procs = hosts.spawn_procs({"gpus": 4})
        attempt(procs.get)
        attempt(lambda: procs.slice(hosts=0).spawn("runners", Runner).run.call(int).get())
        until(lambda: failures and not psutil.Process(int(sys.argv[3])).children(True)[1:])
        say(hosts.spawn_procs().spawn("runners", Runner).run.call(int).get().values())
        say([failure.ranks for failure in failures])
    """
    with Agent() as roomy, Agent() as cramped:
        args = roomy.address, cramped.address, roomy.process.pid
        resource.prlimit(cramped.process.pid, resource.RLIMIT_NOFILE, (76, 76))
        cause = r"SupervisionError rank 4 .* could not start: the host agent needs .*ulimit -n"
        told = re.escape(str([list(range(8))]))
        check(run, source, cause, "ranks 0-3, 5-7 .* rolled back", r"\[0, 0\]", told, args=args)


def test_more_large_constructors_than_the_coordinator_has_descriptors(run):
    source = """
        ration_descriptors(120)
        procs = this_host().spawn_procs()
        say(len([procs.spawn("holder", Holder, bytes(MIB + 1)).get() for _ in range(100)]))
    """
    check(run, source, "100")


def test_a_low_soft_limit_rises_when_the_script_needs_that(run):
    source = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200))
        runners = start_runners().get()
        say(resource.getrlimit(resource.RLIMIT_NOFILE))
        hog()
        attempt(lambda: runners.run.call_one(int).get())
        say(resource.getrlimit(resource.RLIMIT_NOFILE))
    """
    check(run, source, "64, 200", "gave 0", "200, 200")


def test_a_script_that_is_out_of_descriptors(run):
    source = """
        ration_descriptors(100)
        held = hog()
        free([held.pop() for _ in range(8)])
        attempt(this_host)
        free(held)
        known, unknown = start_runners(), start_runners().get()
        known.run.call_one(int).get()
        held = hog()
        attempt(start_runners)
        attempt(lambda: unknown.run.call_one(int).get())
        attempt(lambda: known.run.call_one(len, bytes(2 * MIB)).get())
        attempt(lambda: known.run.call_one(bytes, 2 * MIB).get())
        attempt(lambda: known.run.call_one(int).get())
        free(held)
        attempt(lambda: unknown.run.call_one(int).get())
    """
    check(
        run,
        source,
        "RefusedError this process needs .* to start a job.*ulimit -n",
        "RefusedError this process needs .* to call the new procs.*ulimit -n",
        "SupervisionError .*its caller is out of file descriptors",
        "OSError .*out of file descriptors",
        "ValueError .*out of memory or of descriptors",
        "gave 0",
        "gave 0",
    )


def test_a_proc_that_is_out_of_descriptors(run):
    source = """
        ration_descriptors(100)
        procs = this_host().spawn_procs()
        runner = procs.spawn("runner", Runner)
        held = runner.run.call_one(hog).get()
        attempt(lambda: runner.run.call_one(len, bytes(2 * MIB)).get())
        attempt(lambda: runner.run.call_one(bytes, 2 * MIB).get())
        attempt(procs.spawn("holder", Holder, bytes(2 * MIB)).get)
        attempt(procs.spawn("async", AsyncRunner).get)
        runner.run.call_one(free, held).get()
        attempt(lambda: procs.spawn("async", AsyncRunner).run.call_one(int).get())
    """
    check(
        run,
        source,
        "ActorError .*out of memory or of descriptors",
        "ActorError .*out of file descriptors",
        "gave ActorMesh",  # A proc that cannot open a constructor's memory is sent the bytes.
        "SupervisionError .*in its event loop.*Too many open files",
        "gave 0",
    )


def test_new_callers_of_a_proc_that_is_out_of_descriptors_hear_so_on_any_host(run):
    source = """
        procs = mesh_client.attach_to_workers(workers=sys.argv[1:]).spawn_procs({"gpus": 3})
        runners = procs.spawn("runners", Runner).flatten("n")
        full, near, old = (runners.slice(n=n) for n in range(3))

        def ask(caller, *work):
            return caller.run.call_one(lambda: full.run.call_one(*work).get()).get()

        ask(old, ration_descriptors, 100)
        held = ask(old, hog)
        attempt(lambda: ask(near, int))
        attempt(lambda: full.run.call_one(int).get())
        attempt(lambda: runners.run.call_settled(int).get().values()[1:])
        ask(old, free, held)
        until(lambda: not full.run.call_one(int).exception())
        until(lambda: not near.run.call_one(lambda: full.run.call_one(int).get()).exception())
        say(failures)
    """
    cause = "rank 0 of proc mesh 'procs' cannot be reached yet: it is out of file descriptors"
    with Agent() as agent:
        patterns = f"ActorError .*{cause}", f"SupervisionError {cause}", r"gave \[0, 0\]", r"^\[\]$"
        check(run, source, *patterns, args=[agent.address])


def test_a_proc_that_runs_out_just_after_its_caller_has_looked_gives_a_warning(run):
    source = """
        def call_without_a_look():
            sys.modules["mesh_server.model.descriptors"]._is_full = lambda pid: False
            return full.run.call_one(int).get()

        ration_descriptors(100)
        full, other = start_runners(), start_runners()
        held = full.run.call_one(hog).get()
        answer = other.run.call_one(call_without_a_look)
        input()
        full.run.call_one(free, held).get()
        say(answer.get())
    """
    script = run(HELPERS + textwrap.dedent(source))
    eventually(lambda: "file descriptor" in script.stderr.lower())
    script.enter()
    assert (script.wait(), script.stdout) == (0, "0\n")


def test_a_script_a_proc_and_a_coordinator_that_are_out_of_memory(run):
    source = """
        procs = this_host().spawn_procs()
        runner = procs.spawn("runner", Runner)
        pid, large = runner.run.call_one(os.getpid).get(), bytes(80 * MIB)
        with short_of_memory(os.getpid(), 40 * MIB):
            attempt(lambda: runner.run.call_one(len, large).get())
            attempt(lambda: runner.run.call_one(bytes, len(large)).get())
        with short_of_memory(coordinator().pid, 40 * MIB):
            attempt(lambda: procs.spawn("holder", Holder, large).initialized.get())
            attempt(lambda: procs.spawn("holder", Holder, mesh_client.per_rank([large])))
        with short_of_memory(pid, 70 * MIB):
            attempt(lambda: runner.run.call_one(len, large * 2).get())
        attempt(lambda: runner.run.call_one(len, large).get())
    """
    check(
        run,
        source,
        "OSError .*out of memory",
        "Error .*out of memory",
        "gave None",
        "RefusedError the coordinator is out of memory",
        "ActorError .*out of memory",
        f"gave {80 << 20}",
    )


def test_procs_that_start_with_too_little_of_something_name_it_and_can_be_respawned(run):
    source = """
        start_runners().get()
        with short_of_memory(template().pid, 30 * MIB):
            procs = this_host().spawn_procs({"gpus": 3})
            attempt(procs.get)
            wait_for_procs(1)
        before = template().rlimit(resource.RLIMIT_NOFILE)
        template().rlimit(resource.RLIMIT_NOFILE, (3, before[1]))
        attempt(procs.respawn().get)
        wait_for_procs(1)
        template().rlimit(resource.RLIMIT_NOFILE, before)
        procs.respawn().get()
        attempt(lambda: procs.spawn("runners", Runner).run.call(int).get().values())
    """
    check(
        run,
        source,
        "could not start: out of processes or threads .* or of memory.* rolled back",
        "could not start: .*Too many open files.* rolled back",
        r"gave \[0, 0, 0\]",
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a user id whose threads are all its own")
def test_a_job_that_is_out_of_threads(run):
    source = """
        if os.getuid() == 0:  # Root is exempt from the limit.
            keep = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
            user = f"--reuid={(1 << 30) + os.getpid()}"
            os.execvp("setpriv", ["setpriv", user, *keep, sys.executable, *sys.argv])

        @contextlib.contextmanager
        def short_of_threads(process, room):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            before = process.rlimit(resource.RLIMIT_NPROC)
            limit = sum(each.num_threads() for each in family) + room
            process.rlimit(resource.RLIMIT_NPROC, (limit, before[1]))
            yield
            process.rlimit(resource.RLIMIT_NPROC, before)

        procs = this_host().spawn_procs()
        pid = procs.spawn("runner", Runner).run.call_one(os.getpid).get()
        with short_of_threads(psutil.Process(pid), -10):
            attempt(procs.spawn("second", Runner).get)
        for room in (-10, 20):
            with short_of_threads(template(), room), this_host().spawn_procs({"gpus": 8}) as many:
                attempt(many.get)
                wait_for_procs(1)
        causes = set()
        for room in itertools.count():  # A proc is denied each thread that it needs, in turn.
            with short_of_threads(template(), room), this_host().spawn_procs() as one:
                try:
                    one.get()
                    break
                except mesh_client.SupervisionError as error:
                    causes.add(str(error).splitlines()[0].partition(") ")[2])
            wait_for_procs(1)
        say(*causes)
        with short_of_threads(coordinator(), -10):
            command = mesh_client.BootstrapCommand(env={"MALLOC_ARENA_MAX": "3"})  # A new template.
            attempt(this_host().spawn_procs({"gpus": 2}, bootstrap_command=command).get)
    """
    cause = re.escape(f"could not start: {exit_messages.NO_THREADS}")
    undone = f"{cause}.* rolled back"
    check(run, source, "failed to get a thread", undone, undone, f"^{cause}$", undone)
