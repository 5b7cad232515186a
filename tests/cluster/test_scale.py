"""Hundreds of procs, a thousand actors and all-to-all calls, for real. Nothing here is timed."""

import pytest

from support.loopback_agents import Agent


@pytest.mark.parametrize("transport", ["unix", "grpc"])
def test_256_procs_run_within_1024_descriptors(run, transport):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        with this_host().spawn_procs({"gpus": 256}) as procs:
            runners = procs.spawn("runners", Runner)
            say(len(set(runners.run.call(os.getpid).get().values())))
            say(set(runners.run.call(resource.getrlimit, resource.RLIMIT_NOFILE).get().values()))
    """
    lines = run(source, env={"MESH_TRANSPORT": transport}).succeed()
    assert lines == ["256", "{(1024, 1024)}"]


@pytest.mark.parametrize("kind", ["Sync", "Async"])
def test_a_proc_holds_1000_actors(run, kind):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 3100))  # An event loop takes three.

        class Numbered(Actor):
            def __init__(self, number):
                self.number = number

        class Sync(Numbered):
            @endpoint
            def who(self):
                return self.number, threading.get_ident()

        class Async(Numbered):
            @endpoint
            async def who(self):
                return self.number, threading.get_ident()

        procs = this_host().spawn_procs()
        actors = [procs.spawn(f"actor{n}", globals()[sys.argv[1]], n) for n in range(1000)]
        answers = [actor.who.call_one() for actor in actors]
        numbers, threads = zip(*(answer.get() for answer in answers))
        say(numbers == tuple(range(1000)), len(set(threads)))
    """
    assert run(source, kind).succeed() == ["True 1000"]


@pytest.mark.parametrize(("transport", "count"), [("unix", 64), ("grpc", 16)])
def test_procs_call_all_to_all(run, transport, count):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        count = int(sys.argv[1])

        class Echo(Actor):
            @endpoint
            def hear(self, caller):
                return caller, current_rank().rank

        def call_all(echoes):
            return list(echoes.hear.call(current_rank().rank).get().values())

        procs = this_host().spawn_procs({"gpus": count})
        echoes, runners = procs.spawn("echoes", Echo), procs.spawn("runners", Runner)
        heard = runners.run.call(call_all, echoes).get().values()
        say([pair for row in heard for pair in row] == [divmod(n, count) for n in range(count**2)])
    """
    assert run(source, count, env={"MESH_TRANSPORT": transport}).succeed() == ["True"]


def test_a_follower_hears_of_each_death_once_and_a_newcomer_of_all(run):
    source = """
        import queue
        from mesh_client.calls.scope import here

        def listen():
            views = queue.SimpleQueue()
            here().ctx.proc.on_command("view", views.put)
            return views

        def first_view(runners):
            views = listen()
            runners.slice(gpus=3).run.call_one(int).get()
            return sorted(status.rank for status in views.get().statuses)

        procs = this_host().spawn_procs({"gpus": 4}, on_failure=lambda failure: True)
        runners = procs.spawn("runners", Runner)
        pids = list(runners.run.call(os.getpid).get().values())
        views = listen()
        for pid in pids[:3]:
            os.kill(pid, signal.SIGKILL)
            say([status.rank for status in views.get().statuses])
        say(start_runners().run.call_one(first_view, runners).get())
    """
    assert run(source).succeed() == ["[0]", "[1]", "[2]", "[0, 1, 2]"]


def test_the_procs_of_a_host_share_one_copy_of_a_large_constructor_argument(run):
    source = """
        import numpy

        class Holder(Actor):
            def __init__(self, array):
                self.array = array
                array[0] += current_rank().rank

            @endpoint
            def describe(self):
                maps = open("/proc/self/maps").read().splitlines()
                files = [line.split()[4] for line in maps if "memfd:actormesh" in line]
                return int(self.array.sum()), *files

        array = numpy.ones(3 << 20, numpy.uint8)
        procs = this_host().spawn_procs({"gpus": 3}, on_failure=lambda failure: True)
        holders = procs.spawn("holders", Holder, array)
        for _ in range(2):
            sums, files = zip(*holders.describe.call().get().values())
            say([each - array.size for each in sums], len(set(files)))
            procs.respawn(all=True).get()
    """
    assert run(source).succeed() == ["[0, 1, 2] 1"] * 2


def test_procs_that_a_command_started_get_a_large_bootstrap_and_constructor(run):
    source = """
        class Holder(Runner):
            def __init__(self, data):
                say(len(data), data.count(7))

        data = bytes([7]) * 3_000_000
        command = mesh_client.BootstrapCommand("env", [sys.executable, "-m", "mesh_client.worker"])
        procs = this_host().spawn_procs(bootstrap=lambda: say(len(data)), bootstrap_command=command)
        procs.spawn("holder", Holder, data).initialized.get()
    """
    assert [line.partition("] ")[2] for line in run(source).succeed()] == [
        "3000000",
        "3000000 3000000",
    ]


def test_a_proc_that_cannot_open_shared_memory_by_its_path_gets_large_constructors(run):
    source = """
        class Holder(Runner):
            def __init__(self, data, own):
                self.got = len(data), set(data), own

            @endpoint
            def describe(self):
                return self.got

        def deny_paths():
            def refuse(event, args):
                if event == "open" and "/fd/" in str(args[0]) and "/self/" not in str(args[0]):
                    raise PermissionError(args[0])

            sys.addaudithook(refuse)

        procs = this_host().spawn_procs(bootstrap=deny_paths)
        procs.initialized.get()
        meshes = [
            procs.spawn(f"holder{n}", Holder, bytes([n]) * 3_000_000, mesh_client.per_rank([n]))
            for n in (1, 2)
        ]
        for mesh in meshes:
            say(mesh.describe.call_one().get())
    """
    assert run(source).succeed() == ["(3000000, {1}, 1)", "(3000000, {2}, 2)"]


def test_large_constructors_cross_hosts_both_ways_and_leave_no_descriptor_behind(run):
    source = """
        import psutil

        class Holder(Actor):
            def __init__(self, data):
                self.data = data

            @endpoint
            def count(self):
                return self.data.count(7)

        def count_on(procs):
            holders = procs.spawn("holders", Holder, bytes([7]) * 3_000_000)
            counts = holders.count.call().get().values()
            holders.stop().get()
            return counts

        far = mesh_client.attach_to_workers(workers=sys.argv[1:]).spawn_procs({"gpus": 2})
        near = this_host().spawn_procs()
        say(count_on(far), count_on(near))
        say(far.slice(gpus=0).spawn("runner", Runner).run.call_one(count_on, near).get())
        coordinator = psutil.Process().children()[0]
        before = coordinator.num_fds()
        say({count_on(near)[0] for _ in range(10)})
        while coordinator.num_fds() > before:  # It may close the last one after it has answered.
            threading.Event().wait(0.01)
    """
    with Agent() as agent:
        lines = run(source, agent.address).succeed()
    assert lines == ["[3000000, 3000000] [3000000]", "[3000000]", "{3000000}"]
