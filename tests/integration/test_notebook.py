"""Notebooks, in a real Jupyter kernel that is driven as a front end drives it."""

import contextlib
import os
import queue
import re
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from support import WAIT, eventually, is_alive
from support.loopback_agents import Agent

# No load can end a patient cell's wait for output, and a wait in vain fails the test.
BE_PATIENT = f"mesh_client.controller.printer._CELL_SECONDS = {10 * WAIT}"
BE_HASTY = "mesh_client.controller.printer._CELL_SECONDS = 0.1"

FIRST_CELL = f"""
    import asyncio, logging, os, signal, subprocess, sys, threading, time
    import mesh_client.controller.printer
    from mesh_client import Actor, attach_to_workers, current_rank, endpoint, this_host

    {BE_PATIENT}

    def printer():
        return next(each for each in threading.enumerate() if each.name == "mesh-output")

    class Runner(Actor):
        @endpoint
        def run(self, function, *args):
            return function(*args)

    def rank():
        return current_rank().rank

    def wait_for(path):
        print("waiting", flush=True)
        while not os.path.exists(path):
            time.sleep(0.01)
        return "released"

    procs = this_host().spawn_procs({{"gpus": 2}})
    runners = await procs.spawn("runners", Runner)
"""


class Cell:
    """What a front end shows under one cell."""

    def __init__(self, kernel):
        self._kernel = kernel
        self.stdout = self.stderr = self.traceback = ""
        self.value = self.error = None
        self.has_ended = False

    def take(self, kind, content):
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind == "execute_result":
            self.value = content["data"]["text/plain"]
        elif kind == "error":
            self.error = content["ename"]
            self.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
        elif kind == "status":
            self.has_ended = content["execution_state"] == "idle"

    def until(self, condition):
        """Read the kernel's messages until `condition(self)` holds."""
        while not condition(self):
            try:
                self._kernel.receive()
            except queue.Empty:
                pytest.fail(f"the kernel is silent, and the cell shows {vars(self)}")
        return self

    def end(self):
        return self.until(lambda cell: cell.has_ended)

    def succeed(self):
        """Return the text of the cell's value."""
        assert self.end().error is None, self.traceback
        return self.value


class Kernel:
    """An ipykernel of this interpreter, with none of the user's settings."""

    def __init__(self, directory, sockets):
        self.directory, self._sockets = directory, sockets
        self._cells = {}
        self.manager = KernelManager(
            transport="ipc",
            ip=os.path.join(sockets, "kernel"),
            connection_file=str(directory / "connection.json"),
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        )
        # ipykernel leaves descriptors alone when it sees pytest's variable.
        env = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
        env |= {"IPYTHONDIR": str(directory / "ipython"), "MESH_RUNTIME_DIR": sockets}
        self.manager.start_kernel(cwd=directory, env=env)
        self._client = self.manager.client()
        self._client.start_channels(stdin=False, hb=False)

    def open_notebook(self):
        self._client.wait_for_ready(WAIT)
        self.start(FIRST_CELL).succeed()

    def start(self, source):
        """Start a cell."""
        request = self._client.execute(textwrap.dedent(source), stop_on_error=False)
        return self._cells.setdefault(request, Cell(self))

    def receive(self):
        message = self._client.get_iopub_msg(timeout=WAIT)
        if cell := self._cells.get(message["parent_header"].get("msg_id")):
            cell.take(message["msg_type"], message["content"])

    def processes(self):
        kernel = psutil.Process(self.manager.provisioner.pid)
        return [kernel, *kernel.children(recursive=True)]

    def sites(self):
        return [name for name in os.listdir(self._sockets) if name.startswith("actormesh-")]

    def close(self):
        self._client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()


@contextlib.contextmanager
def running_notebook(directory):
    # A socket's path is too short for `tmp_path`.
    with (
        tempfile.TemporaryDirectory(prefix="mesh-test-", dir="/tmp") as sockets,
        contextlib.closing(Kernel(directory, sockets)) as kernel,
    ):
        kernel.open_notebook()
        yield kernel


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with running_notebook(tmp_path_factory.mktemp("notebook")) as kernel:
        yield kernel


def check_that_the_meshes_work(kernel):
    assert kernel.start("runners.run.call(rank).get().values()").succeed() == "[0, 1]"
    assert kernel.start("(await runners.run.call(rank)).values()").succeed() == "[0, 1]"


def test_cells_await_at_the_top_level_and_may_block_too(kernel):
    cell = kernel.start("""
        calls = [runners.slice(gpus=each).run.call_one(abs, -each) for each in (1, 0)]
        await asyncio.gather(*calls), [await each for each in runners.run.stream(int, "7")]
    """)
    assert cell.succeed() == "([1, 0], [7, 7])"
    check_that_the_meshes_work(kernel)


def test_a_notebook_is_a_guest_of_another_job_and_outlives_it(kernel, run):
    source = "start_runners(2).get(); say(mesh_client.this_host().info.job); input()"
    script = run(source, env={"MESH_RUNTIME_DIR": kernel._sockets})
    script.expect("\n")
    job = script.stdout.strip()
    joining = f"""
        import mesh_client
        theirs = mesh_client.connect({job!r}).actors("runners")
        (await theirs.run.call(rank)).values()
    """
    assert [kernel.start(joining).succeed() for _ in range(2)] == ["[0, 1]"] * 2
    script.enter()
    assert script.succeed() == [job]
    late = "isinstance(theirs.run.call(rank).exception(), mesh_client.SupervisionError)"
    assert kernel.start(late).succeed() == "True"
    check_that_the_meshes_work(kernel)


def test_a_redefined_class_serves_new_actors_and_old_ones_keep_theirs(kernel):
    define = """
        def word():
            return {0!r}

        class Greeter(Actor):
            @endpoint
            def greet(self):
                return {0!r}, word()
    """
    kernel.start(define.format("hi")).succeed()
    kernel.start("old = await procs.spawn('old', Greeter)").succeed()
    kernel.start(define.format("yo")).succeed()
    kernel.start("new = await procs.spawn('new', Greeter)").succeed()
    cell = kernel.start("[set((await each.greet.call()).values()) for each in (old, new)]")
    assert cell.succeed() == "[{('hi', 'yo')}, {('yo', 'yo')}]"  # As in the notebook's own process.


def test_running_a_spawning_cell_again_gives_new_actors(kernel):
    source = """
        class Counter(Actor):
            count = 0

            @endpoint
            def add(self):
                self.count += {}
                return self.count

        counters = procs.spawn("counters", Counter)
        counters.add.call().get().values()
    """
    assert kernel.start(source.format(1)).succeed() == "[1, 1]"
    assert kernel.start(source.format(5)).succeed() == "[5, 5]"


def test_output_goes_to_the_cell_that_is_running(kernel, tmp_path):
    cell = kernel.start(f"""
        def speak():
            logging.info("logged")
            subprocess.run(["echo", "from a child"])
            wait_for({str(tmp_path / "go")!r})

        await runners.slice(gpus=1).run.call_one(speak)
    """)
    cell.until(lambda cell: cell.stdout.count("\n") == 2 and cell.stderr.endswith("\n"))
    assert not cell.has_ended
    assert cell.stdout == "[runners 1] from a child\n[runners 1] waiting\n"
    assert cell.stderr == "[runners 1] INFO:root:logged\n"
    (tmp_path / "go").touch()
    cell.succeed()


@pytest.mark.parametrize("wait", ["{}.get()", "await {}"])
def test_under_run_all_each_cell_shows_the_output_of_its_own_calls(kernel, wait):
    kernel.start("""
        def report(step):
            print("step", step)
            print("warning", step, file=sys.stderr)
    """)
    cells = [kernel.start(wait.format(f"runners.run.call(report, {n})")) for n in range(10)]
    for n, cell in enumerate(cells):
        cell.succeed()
        assert sorted(cell.stdout.splitlines()) == [f"[runners {r}] step {n}" for r in (0, 1)]
        assert sorted(cell.stderr.splitlines()) == [f"[runners {r}] warning {n}" for r in (0, 1)]


@pytest.fixture
def folding(kernel):
    """Only the end of a cell releases what `runners` print."""
    kernel.start("await procs.logging_option(aggregate_window_sec=3600)").succeed()
    yield
    kernel.start("await procs.logging_option()").succeed()


def test_the_end_of_a_cell_ends_the_window_even_if_the_cell_raises(kernel, folding):
    cell = kernel.start("await runners.run.call(print, 'alike'); 1 / 0").end()
    assert (cell.stdout, cell.error) == ("[runners 0-1] alike\n", "ZeroDivisionError")


@pytest.fixture
def stalling(kernel, folding):
    """Once the end of a cell waits for it, the printer shows one text and stalls until `resume`."""
    kernel.start("""
        resume, show = threading.Event(), mesh_client.controller.printer.show

        def stall(descriptor, text):
            while printer()._due <= printer()._shown:
                time.sleep(0.01)
            time.sleep(0.1)  # A cell that did not wait would be over by now.
            show(descriptor, text)
            resume.wait()

        mesh_client.controller.printer.show = stall
    """).succeed()
    yield
    kernel.start(
        f"mesh_client.controller.printer.show = show; resume.set(); {BE_PATIENT}"
    ).succeed()
    eventually(lambda: kernel.start("printer()._shown >= printer()._due").succeed() == "True")


@pytest.mark.parametrize("wait", ["{}.get()", "await {}"])
def test_a_cell_waits_for_the_printer_until_an_interrupt_and_the_next_does_not(
    kernel, stalling, wait
):
    cell = kernel.start(wait.format("runners.run.call(print, 'slowly')"))
    cell.until(lambda cell: cell.stdout)
    assert not cell.has_ended
    kernel.manager.interrupt_kernel()
    cell.succeed()
    assert (cell.stdout, cell.stderr) == ("[runners 0-1] slowly\n", "")
    check_that_the_meshes_work(kernel)


def test_a_cell_gives_up_on_a_stalled_printer(kernel, stalling):
    assert kernel.start(f"{BE_HASTY}; await runners.run.call(print); 7").succeed() == "7"


@contextlib.contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


@pytest.fixture
def agent(kernel):
    """The pid of another host's agent, which has the actor `far`."""
    with Agent() as agent:
        kernel.start(f"""
            hosts = attach_to_workers(workers=[{agent.address!r}])
            far = await hosts.spawn_procs().spawn("far", Runner)
        """).succeed()
        yield agent.process.pid
        kernel.start("await hosts.shutdown()").succeed()


def test_a_cell_waits_for_a_slow_host_but_not_twice_for_a_frozen_one(kernel, agent):
    pid = kernel.start("await far.run.call_one(os.getpid)").succeed()
    with frozen(agent):
        Path(f"/proc/{pid}/fd/1").write_text("unfinished")
        cell = kernel.start(f"threading.Timer(0.1, os.kill, ({agent}, signal.SIGCONT)).start()")
        assert cell.end().stdout == "[far 0] unfinished"
    with frozen(agent):
        cell = kernel.start("""
            printer()._logs.Flush(mesh_client.controller.printer.FlushRequest(timeout_seconds=0.01))
            await runners.slice(gpus=0).run.call_one(print, "near")
        """)
        cell.succeed()
        assert cell.stdout == "\n[runners 0] near\n"


def test_cells_outlast_a_frozen_or_dead_coordinator_and_the_hook_goes_with_its_job(kernel):
    def hooks():
        return kernel.start("str(get_ipython().events.callbacks).count('each_cell')").succeed()

    assert hooks() == "1"
    (coordinator,) = kernel.processes()[0].children()
    with frozen(coordinator.pid):
        kernel.start(BE_HASTY).succeed()
    coordinator.kill()
    kernel.start(BE_PATIENT).succeed()
    eventually(lambda: hooks() == "0")
    kernel.start("await mesh_client.shutdown_context(); this_host()").succeed()
    assert hooks() == "1"
    kernel.start("await mesh_client.shutdown_context()").succeed()
    assert hooks() == "0"
    kernel.open_notebook()


def test_an_error_shows_the_line_of_the_cell_that_raised(kernel):
    kernel.start("def divide(n):\n    return 100 // n").succeed()
    cell = kernel.start("runners.run.call(divide, 0).get()").end()
    assert cell.error == "ActorError" and "ZeroDivisionError" in cell.traceback
    assert ", line 2, in divide\n    return 100 // n\nZeroDivisionError" in cell.traceback


@pytest.mark.parametrize(
    ("wait", "error"), [("call.get()", "KeyboardInterrupt"), ("await call", "CancelledError")]
)
def test_an_interrupt_ends_the_wait_and_nothing_else(kernel, tmp_path, wait, error):
    cell = kernel.start(f"call = runners.run.call(wait_for, {str(tmp_path / 'go')!r})\n{wait}")
    cell.until(lambda cell: cell.stdout.count("waiting") == 2)
    processes = kernel.processes()
    kernel.manager.interrupt_kernel()
    assert cell.end().error == error
    (tmp_path / "go").touch()
    assert kernel.start(f"({wait}).values()").succeed() == "['released', 'released']"
    check_that_the_meshes_work(kernel)
    assert kernel.processes() == processes


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [("lambda: 1 // 0", "broadcast(lambda: 1 // 0)"), ("signal.raise_signal, 9", "SIGKILL")],
)
def test_an_unhandled_failure_is_shown_and_spares_the_kernel(kernel, mishap, cause):
    cell = kernel.start(f"""
        doomed = await this_host().spawn_procs().spawn("doomed", Runner)
        doomed.run.broadcast({mishap})
    """)
    cell.until(lambda cell: cause in cell.stderr.partition("actormesh: unhandled failure")[2])
    assert kernel.start("await doomed.run.call_one(rank)").end().error == "SupervisionError"
    check_that_the_meshes_work(kernel)


def start_work_that_must_not_outlive(kernel):
    """Leave the procs busy, each with a child in a session of its own. Return all processes."""
    kernel.start("""
        def start_child():
            return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

        await runners.run.call(start_child)
        runners.run.broadcast(wait_for, "never")
    """).until(lambda cell: cell.stdout.count("waiting") == 2)
    processes = kernel.processes()
    assert [each.name() for each in processes].count("sleep") == 2 and kernel.sites()
    return processes


@pytest.mark.parametrize("now", [False, True], ids=["asked", "killed"])
def test_a_restart_and_a_shutdown_leave_nothing(tmp_path, now):
    with running_notebook(tmp_path) as kernel:
        processes = start_work_that_must_not_outlive(kernel)
        kernel.manager.restart_kernel(now)
        eventually(lambda: not any(is_alive(each.pid) for each in processes) and not kernel.sites())
        kernel.open_notebook()
        processes = start_work_that_must_not_outlive(kernel)
        kernel.manager.shutdown_kernel(now)
        eventually(lambda: not any(is_alive(each.pid) for each in processes) and not kernel.sites())
