"""A clean end finishes the work that was accepted, and names all that it gives up."""

import pytest

from support import endings, eventually
from support.endings import saved

start = endings.start


def test_queued_running_and_forwarded_messages_finish_whatever_the_order_of_spawning(start):
    script = start("""
        class Slow(Runner):
            def __init__(self):
                time.sleep(0.5)

        def pass_on(stages, item):
            time.sleep(0.02)
            if stages:
                stages[0].run.broadcast(pass_on, stages[1:], item)
            else:
                save(item)

        a, b, c = spawn(name="a"), spawn(Slow, "b"), spawn(name="c")
        for item in range(5):
            a.run.broadcast(pass_on, [c, b, a, c], item)
    """)
    assert (script.wait(), saved(script)) == (0, list("01234"))
    assert "dropped" not in script.stderr


def test_a_long_wait_is_explained_once_and_ends_when_the_work_does(start):
    script = start("""
        with this_host().spawn_procs() as procs:
            crew = procs.spawn("crew", Keeper)
            crew.run.broadcast(wait_for_file, "go")
            crew.run.broadcast(save, "weights")
        say(open("saved").read().split())
    """)
    eventually(lambda: "waiting for run() in rank 0 of 'crew'" in script.stderr)
    (script.directory / "go").touch()
    assert (script.wait(), script.stdout) == (0, "['weights', 'cleanup']\n")
    [line] = script.stderr.splitlines()
    assert "Ctrl-C" in line and "daemon=True" in line


def test_ctrl_c_gives_up_the_wait_and_still_cleans_up(start):
    script = start("spawn(Keeper).run.broadcast(hang)")
    eventually(lambda: "waiting for run()" in script.stderr)
    script.press_ctrl_c()
    assert (script.wait(), saved(script)) == (130, ["cleanup"])
    assert "rank 0 of 'crew': the stop dropped an unfinished call of run()" in script.stderr


def test_a_stop_refuses_outsiders_and_lets_its_own_ranks_go_on(start):
    script = start("""
        def pass_on(other):
            wait_for_file("go")
            other.run.broadcast(save, "inside")

        def knock(crew):
            while not (error := crew.run.call_one(int).exception()):
                pass
            return type(error).__name__

        procs = this_host().spawn_procs({"gpus": 2})
        crew, outsider = procs.spawn("crew", Runner).get(), spawn(name="outsider")
        crew.slice(gpus=0).run.broadcast(pass_on, crew.slice(gpus=1))
        stopping = procs.stop()
        say(outsider.run.call_one(knock, crew.slice(gpus=1)).get())
        open("go", "w").close()
        stopping.get()
    """)
    assert (script.wait(), script.stdout, saved(script)) == (0, "StoppedError\n", ["inside"])


def test_a_chain_of_messages_that_never_ends_is_given_up_with_an_error(start):
    script = start(
        """
        def again(me):
            me.run.broadcast(again, me)

        crew = spawn(Keeper).get()
        crew.run.broadcast(again, crew)
        """,
        MESH_STOP_TIMEOUT="2",
    )
    assert script.wait() == 1 and "gave up on" in script.stderr


@pytest.mark.parametrize("kind", ["sync", "async", "concurrent"])
def test_a_daemon_is_not_waited_for_even_if_it_keeps_sending(start, kind):
    decorator = "concurrent_endpoint" if kind == "concurrent" else "endpoint"
    define, pause = ("def", "time") if kind == "sync" else ("async def", "await asyncio")
    script = start(f"""
        class Producer(Actor):
            @{decorator}(daemon=True)
            {define} loop(self, sink):
                open("looping", "w").close()
                while True:
                    sink.run.broadcast(time.sleep, 0.002)
                    {pause}.sleep(0.001)

            def __cleanup__(self, error):
                save("cleanup")

        producer, sink = spawn(Producer), spawn(name="sink").get()
        producer.loop.broadcast(sink)
        wait_for_file("looping")
        sink.run.broadcast(save, "weights")
    """)
    assert (script.wait(), saved(script)) == (0, ["cleanup", "weights"])
    assert "loop()" not in script.stderr


@pytest.mark.parametrize(
    "excuse",
    [
        "future = one.run.call_one(stick); wait_for_file('stuck'); future.cancel()",
        "one.run.call_one(stick).exception(timeout=0.1)",
        "asyncio.run(asyncio.wait_for(one.run.call_one(stick), 0.1))",
        "crew.run.call(lambda: 1 / 0 if current_rank().rank else stick()).exception()",
        "one.run.broadcast(stick); wait_for_file('stuck'); other.run.call_one(die).exception()",
    ],
    ids=["cancelled", "timed out", "await timed out", "another rank raised", "another rank died"],
)
def test_a_call_that_nobody_waits_for_is_cut_off_and_named(start, excuse):
    script = start(f"""
        def stick():
            open("stuck", "w").close()
            hang()

        crew = spawn(Keeper, count=2, on_failure=lambda failure: True).get()
        one, other = crew.slice(gpus=0), crew.slice(gpus=1)
        try:
            {excuse}
        except TimeoutError:
            pass
        wait_for_file("stuck")
    """)
    assert script.wait() == 0 and "cleanup" in saved(script)
    assert "rank 0 of 'crew': the stop dropped an unfinished call of run()" in script.stderr


def test_a_call_that_is_waited_for_again_is_finished(start):
    script = start("""
        crew = spawn().get()
        future = crew.run.call_one(save, "weights", 2)
        future.exception(timeout=0)
        time.sleep(0.4)
        threading.Thread(target=future.get, daemon=True).start()
        time.sleep(0.2)
    """)
    assert (script.wait(), saved(script)) == (0, ["weights"])


def test_a_concurrent_endpoint_that_has_answered_is_not_waited_for(start):
    script = start("""
        class Server(Actor):
            @concurrent_endpoint(explicit_response_port=True)
            async def serve(self, port):
                port.send("serving")
                await asyncio.Event().wait()

        spawn(Server).serve.call_one().get()
    """)
    assert script.wait() == 0 and "call of serve()" in script.stderr


def test_an_endpoint_in_native_code_is_abandoned_with_what_waits_behind_it(start):
    script = start("""
        def stick():
            mesh_client.actors.finishing.STOP_SECONDS = 1
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            open("stuck", "w").close()
            time.sleep(600)

        crew = spawn(Keeper)
        future = crew.run.call_one(stick)
        wait_for_file("stuck")
        future.cancel()
        crew.run.broadcast(save, "weights")
    """)
    assert (script.wait(), saved(script)) == (1, ["cleanup"])
    assert "of run()" in script.stderr


def test_a_stop_with_a_timeout_names_what_it_dropped_and_is_no_error(start):
    script = start("""
        crew = spawn().get()
        for _ in range(3):
            crew.run.broadcast(hang)
        crew.stop(timeout=1).get()
    """)
    assert script.wait() == 0 and "dropped 3 unfinished calls of run()" in script.stderr


def test_an_actor_that_waits_for_its_own_stop_does_not_hold_it_up(start):
    script = start("""
        crew = spawn(Keeper)
        say(type(crew.run.call_one(lambda: crew.stop().get()).exception()).__name__)
    """)
    assert (script.wait(), script.stdout, saved(script)) == (0, "StoppedError\n", ["cleanup"])


def test_what_a_cleanup_sends_to_an_older_mesh_is_finished(start):
    script = start("""
        disk = spawn(name="disk")

        class Trainer(Runner):
            def __cleanup__(self, error):
                disk.run.broadcast(save, "weights", 0.2)

        spawn(Trainer).get()
    """)
    assert (script.wait(), saved(script)) == (0, ["weights"])


def test_a_bad_limit_is_refused_when_the_job_starts(start):
    script = start("spawn()", MESH_STOP_TIMEOUT="soon")
    assert script.wait() == 1 and "MESH_STOP_TIMEOUT must be a finite number" in script.stderr


def test_a_block_that_exits_with_status_zero_ends_cleanly(start):
    script = start("""
        with this_host().spawn_procs() as procs:
            procs.spawn("crew", Runner).run.broadcast(save, "weights", 1.5)
            sys.exit(0)
    """)
    assert (script.wait(), saved(script)) == (0, ["weights"])


def test_what_a_messages_helper_thread_sends_is_followed(start):
    script = start("""
        def pass_on(last):
            time.sleep(0.3)
            last.run.broadcast(save, "weights")

        def through_a_thread(second, last):
            time.sleep(0.3)
            thread = threading.Thread(target=second.run.broadcast, args=(pass_on, last))
            thread.start()
            thread.join()

        first, second, last = (spawn(name=name).get() for name in ("first", "second", "last"))
        first.run.broadcast(through_a_thread, second, last)
    """)
    assert (script.wait(), saved(script)) == (0, ["weights"])


def test_a_threads_last_message_leaves_before_its_proc_exits(start):
    script = start("""
        def later(disk):
            time.sleep(0.5)
            disk.run.broadcast(save, "weights")

        disk = spawn(name="disk").get()
        with this_host().spawn_procs() as procs:
            crew = procs.spawn("crew", Runner)
            crew.run.call(lambda: threading.Thread(target=later, args=[disk]).start()).get()
        wait_for_file("saved")
    """)
    assert (script.wait(), saved(script)) == (0, ["weights"])


def test_a_proc_that_is_killed_while_its_threads_finish_fails_the_script(start):
    script = start("""
        def doomed():
            threading.main_thread().join()
            die()

        spawn().run.call(lambda: threading.Thread(target=doomed).start()).get()
    """)
    assert script.wait() == 1 and "SIGKILL while exiting" in script.stderr


@pytest.mark.parametrize(
    "wait", ["await buffer.run.call_one(hang)", "await asyncio.to_thread(hang)"]
)
def test_what_a_daemon_waits_for_is_not_waited_for(start, wait):
    script = start(f"""
        class Consumer(Actor):
            @endpoint(daemon=True)
            async def loop(self, buffer):
                asyncio.get_running_loop().call_soon(save, "looping")
                {wait}

        spawn(Consumer).loop.broadcast(spawn(name="buffer").get())
        wait_for_file("saved")
    """)
    assert script.wait() == 0


def test_an_actor_in_the_stoppers_own_proc_may_still_send_to_itself(start):
    script = start("""
        crew = mesh_client.this_proc().spawn("crew", Runner)
        crew.run.broadcast(lambda: time.sleep(0.3) or crew.run.broadcast(save, "weights"))
        crew.stop().get()
    """)
    assert (script.wait(), saved(script)) == (0, ["weights"])


def test_an_abandoned_actor_does_not_cost_its_neighbours_their_work(start):
    script = start("""
        procs = this_host().spawn_procs()
        first, stuck = procs.spawn("first", Runner).get(), procs.spawn("stuck", Runner).get()
        stuck.run.broadcast(time.sleep, 600)
        stuck.stop(timeout=0.3).get()
        newest = spawn(name="newest").get()
        first.run.broadcast(lambda: time.sleep(0.5) or newest.run.broadcast(save, "weights"))
    """)
    assert (script.wait(), saved(script)) == (0, ["weights"])


def test_a_child_that_waits_for_its_owners_stop_does_not_hold_it_up(start):
    script = start("""
        def delegate(me):
            spawn(Keeper, "child").run.broadcast(lambda: me.stop().get())

        owner = spawn(Keeper, "owner")
        owner.run.broadcast(delegate, owner)
        wait_for_file("saved")
    """)
    assert (script.wait(), saved(script)) == (0, ["cleanup", "cleanup"])


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_failure_handler_may_wait_for_its_own_actors_stop(start, kind):
    define, wait = (
        ("def", "self.me.stop().get()") if kind == "sync" else ("async def", "await self.me.stop()")
    )
    script = start(f"""
        class Owner(Actor):
            @endpoint
            {define} begin(self, me):
                self.me = me
                spawn(name="child").run.broadcast(die)

            {define} __supervise__(self, failure):
                {wait}
                return True

            def __cleanup__(self, error):
                save("cleanup")

        owner = spawn(Owner)
        owner.begin.broadcast(owner)
        wait_for_file("saved")
    """)
    assert (script.wait(), saved(script)) == (0, ["cleanup"])


def test_the_call_of_a_caller_that_has_died_is_not_waited_for(start):
    script = start("""
        def stick():
            open("stuck", "w").close()
            hang()

        def ask_and_die(buffer):
            buffer.run.call_one(stick)
            wait_for_file("stuck")
            die()

        buffer, caller = spawn(Keeper, "buffer"), spawn(on_failure=lambda failure: True)
        caller.run.call_one(ask_and_die, buffer).exception()
    """)
    assert (script.wait(), saved(script)) == (0, ["cleanup"])
    assert "'buffer': the stop dropped an unfinished call of run()" in script.stderr


def test_the_call_of_a_caller_that_was_stopped_is_finished(start):
    script = start("""
        disk = spawn(name="disk").get()
        with this_host().spawn_procs() as procs:
            caller = procs.spawn("caller", Runner)
            caller.run.broadcast(lambda: disk.run.call_one(wait_for_file, "go"))
            caller.run.broadcast(lambda: disk.run.call_one(save, "weights"))
    """)
    eventually(lambda: "waiting for run() in rank 0 of 'disk'" in script.stderr)
    (script.directory / "go").touch()
    assert (script.wait(), saved(script)) == (0, ["weights"])


def test_sigterm_during_the_exit_leaves_time_for_running_work(start):
    script = start("""
        crew = spawn(Keeper)
        crew.run.broadcast(wait_for_file, "go")
        crew.run.broadcast(save, "weights", 1)
    """)
    eventually(lambda: "waiting for run()" in script.stderr)
    script.process.terminate()
    (script.directory / "go").touch()
    assert (script.wait(), saved(script)) == (-15, ["cleanup", "weights"])


@pytest.mark.parametrize("step", ["time.sleep(0.01)", "block_in_c()"])
def test_an_async_endpoint_that_never_awaits_is_cut_off_and_cleaned_up(start, step):
    script = start(f"""
        def block_in_c():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(600)

        class Trainer(Actor):
            @endpoint(daemon=True)
            async def train(self):
                open("training", "w").close()
                while True:
                    {step}

            async def __cleanup__(self, error):
                await asyncio.sleep(0)
                save("cleanup")

        spawn(Trainer).train.broadcast()
        wait_for_file("training")
    """)
    assert (script.wait(), saved(script)) == (0, ["cleanup"])
