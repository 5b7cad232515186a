"""Nothing fails unseen: errors that nobody reads, and work that can never run, are printed."""

import pytest

from support import endings, eventually

start = endings.start


@pytest.mark.parametrize(
    "call",
    ["crew.run.call(int, 'x')", "kept = crew.run.call_one(int, 'x')", "crew.run.stream(int, 'x')"],
)
def test_the_error_of_a_future_that_nobody_reads_is_printed_once(start, call):
    script = start(f"crew = spawn()\n{call}\ncrew.run.call(int, 'y').exception()")
    assert script.wait() == 0
    assert (script.stderr.count("base 10: 'x'"), script.stderr.count("base 10: 'y'")) == (1, 0)


def test_the_error_of_a_background_task_is_printed_unless_it_is_awaited(start):
    script = start("""
        async def fail(text):
            raise ValueError(text.upper())

        class Engine(Actor):
            @endpoint
            async def start(self):
                self.task = asyncio.create_task(fail("kept"))
                await asyncio.gather(asyncio.create_task(fail("awaited")), return_exceptions=True)

        spawn(Engine).start.call().get()
    """)
    assert (script.wait(), script.stderr.count("KEPT"), script.stderr.count("AWAITED")) == (0, 1, 0)


def test_a_rank_that_dies_slowly_in_every_start_uses_up_its_restarts(start):
    script = start("""
        class Hungry(Actor):
            def __init__(self):
                time.sleep(0.1)
                raise MemoryError("NO ROOM".lower())

        told = threading.Event()
        restart = mesh_client.Restart(max_restarts=2, within=0.01)
        spawn(Hungry, restart=restart, on_failure=lambda failure: told.set() or True)
        told.wait()
    """)
    assert script.wait() == 0
    assert script.stderr.count("restarting rank 0") == script.stderr.count("no room") // 2 == 2


@pytest.mark.parametrize("stopped", ["procs", "sink"])
def test_a_broadcast_to_a_stopped_mesh_raises_on_a_fresh_handle(start, stopped):
    script = start(f"""
        procs = this_host().spawn_procs()
        stage, sink = spawn(), procs.spawn("sink", Runner)
        send = lambda: stage.run.call_one(lambda sink: sink.run.broadcast(int), sink).exception()
        send()
        {stopped}.stop().get()
        while not send():
            pass
        say({{type(send().exception).__name__ for _ in range(10)}})
    """)
    assert (script.wait(), script.stdout) == (0, "{'StoppedError'}\n")


def test_an_unread_call_to_a_stopped_mesh_is_printed(start):
    script = start("crew = spawn(); crew.stop().get(); crew.run.call_one(save, 'weights')")
    assert script.wait() == 0 and "nobody read" in script.stderr and "stopped" in script.stderr


def test_a_background_task_that_a_stop_cancels_is_named(start):
    script = start("""
        class Engine(Actor):
            @endpoint
            async def start(self):
                self.task = asyncio.create_task(self.upload())

            async def upload(self):
                await asyncio.Event().wait()

        spawn(Engine).start.call().get()
    """)
    assert script.wait() == 0 and "dropped an unfinished call of upload()" in script.stderr


@pytest.mark.parametrize("call", ["call", "call_one"])
def test_a_call_that_raises_during_the_exit_fails_the_script(start, call):
    script = start(f"spawn().run.{call}(lambda: wait_for_file('go') or open('no/such/folder'))")
    eventually(lambda: "waiting for run()" in script.stderr)
    (script.directory / "go").touch()
    assert script.wait() == 1 and "FileNotFoundError" in script.stderr


def test_a_daemon_that_holds_up_a_call_is_named(start):
    script = start("""
        class Looper(Runner):
            @endpoint(daemon=True)
            def loop(self):
                wait_for_file("go")

        crew = spawn(Looper)
        crew.loop.broadcast()
        say(crew.run.call_one(int).get())
    """)
    eventually(lambda: "cannot run run() until the daemon loop() returns" in script.stderr)
    (script.directory / "go").touch()
    assert (script.wait(), script.stdout) == (0, "0\n")
