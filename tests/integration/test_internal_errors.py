"""A bug that is planted in a proc's runtime fails that proc, with its traceback."""

import pytest

PLANT = """
    import pkgutil

    def planted_bug(*_):
        raise ValueError("planted")

    def plant(owner, *names):
        for name in names:
            setattr(pkgutil.resolve_name(owner), name, planted_bug)

    async def dying_task():
        planted_bug()

    def plant_on_loop(kind):
        proc = mesh_client.calls.scope.here().ctx.proc
        work = planted_bug if kind == "callback" else lambda: proc.tasks.start(dying_task())
        proc.loop.call_soon_threadsafe(work)

    runners = start_runners()
    runners.run.call(int).get()
"""


def assert_failed_loudly(script):
    assert script.wait() == 1
    assert "in planted_bug" in script.stderr and "internal error" in script.stderr
    assert [each for each in ("malformed", "link broke", "silent") if each in script.stderr] == []


@pytest.mark.parametrize("kind", ["callback", "task"])
@pytest.mark.parametrize("plant", ["plant_on_loop({!r})", "runners.run.call(plant_on_loop, {!r})"])
def test_a_dead_task_or_callback_fails_its_proc(run, plant, kind):
    assert_failed_loudly(run(f"{PLANT}\n    {plant.format(kind)}\n    hang()"))


def test_a_bug_in_a_workers_taking_of_a_frame_is_not_a_broken_link(run):
    script = run(f"""{PLANT}
    runners.run.call(plant, "mesh_server.agent.mailbox:Mailbox", "put", "try_put").get()
    runners.run.call(int).get()
    """)
    assert_failed_loudly(script)


def test_a_bug_in_the_scripts_taking_of_a_frame_is_not_the_workers_fault(run):
    script = run(f"""{PLANT}
    plant("mesh_client.calls.collectors:SettledReplies", "_collect")
    runners.run.call_settled(int).get()
    """)
    assert_failed_loudly(script)
