"""Code from the script, in real procs. tests/unit/test_script_codec.py has each kind of it."""

import sys
import textwrap

import pytest

from support.loopback_agents import Agent

_SHARED_NAMESPACE = """
    import dataclasses, pickle

    SHARD, CONFIG = "unset", {"rate": 0}

    class Refused(Exception):
        pass

    @dataclasses.dataclass
    class Task:
        number: int
        done = 0

    def prepare():
        global SHARD
        SHARD = "loaded"

    class Worker(Actor):
        def __init__(self):
            self.rate = CONFIG["rate"]

        @endpoint
        def work(self, task):
            if not isinstance(task, Task):
                raise Refused(task)
            Task.done += 1
            return SHARD, self.rate, Task.done, pickle.dumps(task)

    procs = this_host().spawn_procs(bootstrap=prepare)
    for rate in range(3):
        CONFIG["rate"] = rate
        worker = procs.spawn(f"worker{rate}", Worker)
        *facts, saved = worker.work.call_one(Task(rate)).get()
        say(*facts, pickle.loads(saved) == Task(rate))
    try:
        worker.work.call_one(None).get()
    except mesh_client.ActorError as error:
        say(type(error.exception) is Refused, Task.done, SHARD)
"""


@pytest.mark.parametrize("how", ["file", "-c", "-m"])
def test_a_procs_code_shares_one_namespace(run, tmp_path, how):
    if how == "-m":
        (package := tmp_path / "package").mkdir()
        (package / "sibling.py").write_text("WORD = 'relative'")
        (package / "train.py").write_text(
            "import mesh_client\nfrom mesh_client import Actor, endpoint, this_host\nsay = print\n"
            + textwrap.dedent(_SHARED_NAMESPACE)
            + "class Importer(Actor):\n"
            + "    def __init__(self): from .sibling import WORD\n"
            + "procs.spawn('importer', Importer).initialized.get()\n"
        )
        command = [sys.executable, "-W", "error", "-m", "package.train"]
        script = run(f"os.chdir({str(tmp_path)!r}); os.execv(sys.executable, {command})")
    else:
        script = run(_SHARED_NAMESPACE, inline=how == "-c")
    expected = [f"loaded {rate} {rate + 1} True" for rate in range(3)]
    assert script.succeed() == [*expected, "True 0 unset"]


def test_each_constructor_of_a_sweep_sees_its_own_value_even_in_a_replacement(run):
    script = run("""
        import time
        CONFIG = {}

        def be_patient():
            sys.modules["mesh_client.actors.constructor_order"].WAIT_SECONDS = 600

        class Trial(Actor):
            def __init__(self):
                time.sleep(0.05)  # Time for the next spawn to overtake, if it could.
                self.rate = CONFIG["rate"]

            @endpoint
            def report(self):
                return self.rate

        procs = this_host().spawn_procs(bootstrap=be_patient, on_failure=lambda failure: True)
        trials = []
        for CONFIG["rate"] in range(4):
            trials.append(procs.spawn(f"trial{len(trials)}", Trial))
        say([each.report.call_one().get() for each in trials])
        try:
            procs.spawn("runner", Runner).run.call_one(die).get()
        except mesh_client.SupervisionError:
            procs.respawn().get()
        say([each.report.call_one().get() for each in trials])
    """)
    assert script.wait() == 0
    assert script.stdout.splitlines() == ["[0, 1, 2, 3]"] * 2


def test_a_costly_class_is_sent_until_each_present_proc_has_answered(run):
    script = run("""
        class Table:
            def __reduce__(self):
                sys.pickled = getattr(sys, "pickled", 0) + 1
                return list, ([7],)

        TABLE = Table()

        class Query:
            def __call__(self):
                return TABLE[0]

        def sends_class(runners):
            sys.pickled = 0
            assert set(runners.run.call(Query()).get().values()) == {7}
            return sys.pickled > 0

        procs = this_host().spawn_procs({"gpus": 2}, on_failure=lambda failure: True)
        runners = procs.spawn("runners", Runner)
        runners.run.call(int).get()
        first = runners.slice(gpus=0)
        say([sends_class(each) for each in (first, first, runners, runners)])
        try:
            first.run.call(die).get()
        except mesh_client.SupervisionError:
            procs.respawn().get()
        say(sends_class(runners))
    """)
    assert script.wait() == 0
    assert script.stdout.splitlines() == ["[True, False, True, False]", "True"]


def test_definitions_reach_another_host_and_procs_that_only_an_actor_calls(run):
    with Agent() as agent:
        script = run(
            """
            import enum
            SCALE = 3

            class Colour(enum.Enum):
                RED = 2
                def scaled(self): return self.value * SCALE

            def ask_a_child(colour):
                global SCALE
                SCALE = threading.Lock()
                child = start_runners()
                return child.run.call_one(lambda: (colour.scaled(), colour, os.umask(0))).get()

            os.umask(0o027)
            hosts = mesh_client.attach_to_workers(workers=[sys.argv[1]], ca="trust_all_connections")
            parent = hosts.spawn_procs().spawn("parent", Runner)
            scaled, colour, umask = parent.run.call_one(ask_a_child, Colour.RED).get()
            say(scaled, colour is Colour.RED, oct(umask))
            """,
            agent.address,
        )
        assert script.succeed() == ["6 True 0o27"]


_POOLS = """
    import multiprocessing, typing

    TABLE = None

    class Found(typing.NamedTuple):
        value: int

    def load():
        global TABLE
        TABLE = {"a": len(__file__)}

    def look_up(key):
        return Found(TABLE[key])

    def use_pools():
        for method in ("fork", "spawn", "forkserver"):
            with multiprocessing.get_context(method).Pool(1, initializer=load) as pool:
                [found] = pool.map(look_up, ["a"])
            print(method, type(found) is Found and found.value == len(__file__), flush=True)
"""
_POOL_RESULTS = ["fork True", "spawn True", "forkserver True"]


def test_children_of_multiprocessing_share_the_namespace_and_skip_the_top_level(run):
    script = run(f"{_POOLS}\n    say('top level')\n    start_runners().run.call(use_pools).get()")
    assert [line.split("] ")[-1] for line in script.succeed()] == ["top level", *_POOL_RESULTS]


def test_children_of_a_program_that_a_proc_runs_as_main_import_it_as_usual(run, tmp_path):
    program = tmp_path / "train.py"
    program.write_text(textwrap.dedent(_POOLS) + "if __name__ == '__main__': use_pools()")
    source = """
        from mesh_client.spmd import SPMDActor
        procs = this_host().spawn_procs()
        procs.spawn("ranks", SPMDActor).main.call("127.0.0.1", 1, sys.argv[1:]).get()
        say(procs.spawn("runners", Runner).run.call_one(lambda: Runner.__name__).get())
    """
    lines = [line.split("] ")[-1] for line in run(source, program).succeed()]
    assert sorted(lines) == sorted([*_POOL_RESULTS, "Runner"])


def test_threads_that_send_a_new_class_at_once_install_it_once(run):
    script = run("""
        from concurrent.futures import ThreadPoolExecutor
        SEEN = []

        class Visit:
            def __call__(self):
                SEEN.append(type(self))
                return len(SEEN), len(set(SEEN))

        procs = this_host().spawn_procs()
        runners = [procs.spawn(f"runners{number}", Runner) for number in range(4)]
        together = threading.Barrier(4)
        sys.setswitchinterval(1e-5)

        def visit(runner):
            together.wait()
            return [runner.run.call_one(lambda: Visit()()).get() for _ in range(10)]

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(visit, runners))
        signal.signal(signal.SIGUSR1, lambda *_: say(runners[0].run.call_one(Visit()).get()))
        signal.raise_signal(signal.SIGUSR1)
    """)
    assert script.succeed() == ["(41, 1)"]


def test_procs_in_the_scripts_process_use_its_own_definitions(run):
    script = run("""
        from mesh_client import AllocSpec, ProcMesh, SimAllocator
        SEEN = []

        class Visit:
            def __call__(self):
                SEEN.append(self)
                return self

        procs = ProcMesh.from_alloc(SimAllocator().allocate(AllocSpec(hosts=2, gpus=2)))
        runners = procs.spawn("runners", Runner)
        visits = runners.run.call(Visit()).get().values()
        say({type(each) for each in (*visits, *SEEN)} == {Visit}, len(set(SEEN)))
    """)
    assert script.succeed() == ["True 4"]


def test_an_async_actor_keeps_context_variables_but_a_concurrent_call_has_a_copy(run):
    script = run("""
        import decimal

        class Precise(Actor):
            @endpoint
            async def set(self, digits):
                decimal.setcontext(decimal.Context(prec=digits))

            @mesh_client.concurrent_endpoint
            async def swap(self, digits):
                before = decimal.getcontext().prec
                decimal.setcontext(decimal.Context(prec=digits))
                return before

            def __cleanup__(self, error):
                say(decimal.getcontext().prec)

        actor = this_host().spawn_procs().spawn("precise", Precise)
        actor.set.call(5).get()
        assert [actor.swap.call_one(9).get() for _ in range(2)] == [5, 5]
    """)
    assert script.succeed()[0].endswith(" 5")


def test_torch_code_travels_and_its_checkpoints_load_anywhere(run):
    script = run("""
        import torch
        from torch.backends import cudnn
        from torch._dynamo import config

        class Net(torch.nn.Linear):
            pass

        NET = Net(200, 200)
        OPTIMIZER = torch.optim.SGD(NET.parameters(), lr=1)
        GRAPHS = []

        def backend(graph, inputs):
            GRAPHS.append(graph)
            return graph

        @torch.compile(backend=backend, fullgraph=True)
        def double(x):
            return 2 * x

        @torch.compile(backend="eager", fullgraph=True)
        def broken(x):
            return untraced(x) + 1

        @torch.compiler.disable
        def untraced(x):
            return x

        def train():
            cudnn.benchmark, config.verbose = True, True
            double(NET.bias).sum().backward()
            OPTIMIZER.step()
            torch.save(NET, "net.pt")
            try:
                broken(torch.ones(1))
            except torch._dynamo.exc.Unsupported:
                return len(GRAPHS), torch.backends.cudnn.benchmark, torch._dynamo.config.verbose

        def load():
            net = torch.load("net.pt", weights_only=False)
            return type(net) is Net and net.bias

        first, second = (start_runners() for _ in range(2))
        say(*first.run.call_one(train).get())
        biases = load(), second.run.call_one(load).get(), first.run.call_one(lambda: NET.bias).get()
        say(all(torch.equal(each, NET.bias - 2) for each in biases))
        NET.weight.data[-1, -1] = 5
        say(first.run.call_one(lambda: NET.weight[-1, -1].item()).get())
    """)
    assert script.succeed() == ["1 True True", "True", "5.0"]


def test_the_controller_may_be_a_spawned_child_of_multiprocessing(run, tmp_path):
    program = tmp_path / "train.py"
    source = """
        import contextlib, pickle
        from mesh_client import Actor, endpoint, this_host

        T = typing.TypeVar("T")

        @contextlib.contextmanager
        def spawned():
            with multiprocessing.get_context("spawn").Pool(1, initializer=load) as pool:
                yield pool

        class Worker(Actor, typing.Generic[T]):
            @endpoint
            def work(self, function):
                with spawned() as pool:
                    [found] = pool.map(look_up, ["a"])
                return function(), found, pickle.dumps(found)

        def control():
            global TABLE
            TABLE = {"a": 7}
            worker = this_host().spawn_procs().spawn("worker", Worker)
            own, found, saved = worker.work.call_one(lambda: look_up("a")).get()
            print(own, type(found) is Found, pickle.loads(saved) == found, flush=True)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=control)
            child.start()
            child.join()
            raise SystemExit(child.exitcode)
    """
    program.write_text(textwrap.dedent(_POOLS) + textwrap.dedent(source))
    script = run("os.execv(sys.executable, [sys.executable, sys.argv[1]])", program)
    assert script.succeed() == ["Found(value=7) True True"]
