"""A feature can be a package of the user's own, with no edit to the core."""

import pytest

FEATURE = """
import contextlib, os
from mesh_client.actors import hooks
from mesh_client.calls.hooks import on_send

seen = []

def tag(send):
    send.frame.metadata["audit"] = f"{send.mesh_name}.{send.endpoint} x{send.ranks}"
    send.on_end.register(seen.append)

@contextlib.contextmanager
def around(actor, message):
    seen.append(message.frame.metadata["audit"])
    yield

def note(text):
    with open("notes", "a") as file:
        print(text, file=file)

def install():
    on_send.register(tag)
    hooks.around_endpoint.register(around)
    hooks.on_endpoint_error.register(lambda actor, message, error: seen.append(repr(error)))
    hooks.proc_environment.register(lambda: {"AUDITED": "yes"})
    hooks.on_proc_start.register(lambda ctx: note(f"start {os.getenv('AUDITED')}"))
    hooks.on_proc_end.register(lambda ctx: note(f"end {os.getenv('AUDITED')}"))
"""
SETUP = f"""
    open("audit.py", "w").write({FEATURE!r})
    sys.path.insert(0, os.getcwd())
    mesh_client.register_feature("audit")
    import audit

    class AsyncRunner(Actor):
        @endpoint
        async def run(self, function, *args):
            return function(*args)
"""


@pytest.mark.parametrize("kind", ["Runner", "AsyncRunner"])
def test_hooks_see_sends_endpoints_and_the_life_of_each_proc(run, kind):
    script = run(f"""{SETUP}
    runners = this_host().spawn_procs({{"gpus": 2}}).spawn("runners", {kind})
    runners.run.call(int, "x").exception()
    runners.run.broadcast(int)
    say(runners.slice(gpus=1).run.call_one(lambda: sys.modules["audit"].seen).get())
    say(audit.seen)
    mesh_client.shutdown_context()
    say(sorted(open("notes").read().splitlines()))
    """)
    error = "ValueError(\"invalid literal for int() with base 10: 'x'\")"
    assert script.succeed() == [
        str(["runners.run x2", error, "runners.run x2", "runners.run x1"]),
        str(["error", "sent", "ok"]),
        str(["end None", "end yes", "end yes", "start None", "start yes", "start yes"]),
    ]


def test_a_feature_reaches_procs_that_a_proc_spawns(run):
    script = run(f"""{SETUP}
    def inner():
        return start_runners().run.call_one(lambda: sys.modules["audit"].seen).get()

    say(start_runners().run.call_one(inner).get())
    """)
    assert script.succeed() == ["['runners.run x1']"]


def test_a_feature_that_a_proc_cannot_import_fails_it_by_name(run):
    script = run(f"""{SETUP}
    sys.path.remove(os.getcwd())
    os.rename("audit.py", "moved.py")
    start_runners().run.call(int).get()
    """)
    assert script.wait() == 1
    assert "No module named 'audit'" in script.stderr


FAULTY = """
import contextlib
from mesh_client.actors import hooks
from mesh_client.calls.hooks import on_send

def bug(*_):
    raise KeyError("a hook's " + "bug")

@contextlib.contextmanager
def around(actor, message):
    with contextlib.suppress(Exception):
        yield
    bug()

def install():
    on_send.register(lambda send: send.on_end.register(bug))
    hooks.around_endpoint.register(around)
    hooks.around_endpoint.register(lambda *_: contextlib.suppress(Exception))
    hooks.on_endpoint_error.register(bug)
"""


@pytest.mark.parametrize("kind", ["Runner", "AsyncRunner"])
def test_hooks_that_swallow_or_raise_afterwards_change_no_result(run, kind):
    script = run(f"""{SETUP.replace(repr(FEATURE), repr(FAULTY))}
    runner = this_host().spawn_procs().spawn("runner", {kind})
    say(type(runner.run.call_one(int, "x").exception().exception).__name__)
    say(runner.run.call_one(int, "7").get())
    """)
    assert (script.wait(), script.stdout) == (0, "ValueError\n7\n")
    assert script.stderr.count("a hook's bug") >= 5 and "internal error" not in script.stderr
