"""Forks, multiprocessing, proxies and odd directories need no special settings."""

import os
import random
import socket
import zlib

import pytest

from mesh_client import Actor, endpoint
from support import WAIT, eventually

FORK = """
import warnings

def in_a_child(function, leave=os._exit):
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(10)
    try:
        function()
    except RuntimeError as error:
        say("refused:", "forked child" in str(error))
    leave(0)
"""


class Archive(Actor):
    def __init__(self, data):
        self.data = data

    @endpoint
    def swap(self, data):
        return zlib.crc32(data), self.data


def test_data_loaders_work_in_an_actor_and_in_the_controller_under_traffic(run):
    script = run("""
        import subprocess
        from torch.utils.data import DataLoader, Dataset

        class Squares(Dataset):
            def __len__(self):
                return 20

            def __getitem__(self, index):
                return index * index

        def train(method="fork", epochs=5):
            loader = DataLoader(Squares(), 5, num_workers=1, multiprocessing_context=method)
            totals = set()
            for _ in range(epochs):
                totals.add(sum(batch.sum().item() for batch in loader))
                subprocess.run("true", check=True)
            return totals

        procs = this_host().spawn_procs()
        on_main_thread, on_other_thread, echo = (procs.spawn(name, Runner) for name in "abc")
        trained, echoes = threading.Event(), []

        def keep_calling():
            while not trained.wait(0.002):
                echoes.append(echo.run.call_one(int, len(echoes)).get())

        echo.initialized.get()
        caller = threading.Thread(target=keep_calling, daemon=True)
        caller.start()
        for trainer in (on_main_thread, on_other_thread):
            remote = trainer.run.call_one(train)
            say(*train(), *remote.get())
        say(*on_main_thread.run.call_one(train, "spawn", 1).get())
        trained.set()
        caller.join()
        say(len(echoes) > 1 and echoes == list(range(len(echoes))))
    """)
    assert script.succeed() == ["2470 2470", "2470 2470", "2470", "True"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pools_take_classes_of_the_script_in_an_actor_and_in_the_controller(run, method):
    source = """
        import dataclasses, multiprocessing

        @dataclasses.dataclass
        class Box:
            content: int

        def doubled(box):
            return Box(2 * box.content)

        def in_a_pool(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(doubled, [Box(1), Box(2)]) == [Box(2), Box(4)]

        if __name__ == "__main__":
            runners = start_runners()
            remote = runners.run.call_one(in_a_pool, sys.argv[1])
            say(in_a_pool(sys.argv[1]), remote.get(), runners.run.call_one(len, "abc").get())
    """
    assert run(source, method).succeed() == ["True True 3"]


def test_forked_child_is_refused_and_its_exit_spares_the_job(run):
    script = run(
        FORK
        + """
procs = this_host().spawn_procs()
runner = procs.spawn("runner", Runner)
gate, receiver = mesh_client.Channel.open()
pending = receiver.recv()
uses = [
    lambda: runner.run.call_one(os.getpid),
    lambda: runner.run.broadcast(os.getpid),
    lambda: this_host().spawn_procs(),
    pending.get,
    procs.stop,
    mesh_client.shutdown_context,
]
runner.initialized.get()
statuses = [in_a_child(use) for use in uses] + [in_a_child(os.getpid, leave=sys.exit)]
gate.send("open")
say(set(statuses), pending.get(), runner.run.call_one(len, "abc").get())
"""
    )
    assert script.succeed() == ["refused: True"] * 6 + ["{0} open 3"]


def test_forked_child_of_an_actor_is_refused_and_spares_its_parent(run):
    script = run(
        FORK
        + """
def use_after_a_fork(peer):
    status = in_a_child(lambda: peer.run.call_one(len, "abc").get())
    say(status, peer.run.call_one(len, "abc").get())

runners = start_runners(2)
runners.slice(gpus=0).run.call_one(use_after_a_fork, runners.slice(gpus=1)).get()
"""
    )
    assert script.succeed() == ["[runners 0] refused: True", "[runners 0] 0 3"]


def test_child_forked_before_any_job_can_have_its_own(run):
    use = "lambda: say(start_runners().run.call_one(len, 'abc').get())"
    assert run(FORK + f"say(in_a_child({use}, leave=sys.exit))").succeed() == ["3", "0"]


def test_child_forked_after_a_job_is_refused_rather_than_left_hanging(run):
    script = run(FORK + "this_host(); mesh_client.shutdown_context(); say(in_a_child(this_host))")
    assert script.succeed() == ["refused: True", "0"]


def test_forked_child_does_not_keep_a_killed_controllers_job_alive(run):
    script = run(
        FORK
        + """
start_runners().initialized.get()
in_a_child(lambda: (signal.alarm(0), say("forked"), sys.stdin.read()))
"""
    )
    script.expect("forked")
    script.process.kill()
    script.wait()
    eventually(lambda: len(run.leftovers()) == 1)
    script.process.stdin.close()


def test_proxy_variables_reach_actors_and_divert_nothing(run):
    names = [f"{scheme}_proxy" for scheme in ("http", "https", "grpc", "all")]
    names += map(str.upper, names.copy())
    source = """
        def proxies(names):
            return {os.environ[name] for name in names}

        def ask(peer, names):
            return peer.run.call_one(proxies, names).get()

        runners = start_runners(2)
        say(*runners.slice(gpus=0).run.call_one(ask, runners.slice(gpus=1), sys.argv[1:]).get())
    """
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(names, url) | dict.fromkeys(["no_proxy", "NO_PROXY", "no_grpc_proxy"])
        assert run(source, *names, env=env).succeed() == [url]
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_tmpdir_may_be_too_long_for_a_socket(run, tmp_path):
    tmpdir = tmp_path / ("a scheduler's scratch " * 8 + "space")
    tmpdir.mkdir()
    source = """
        import tempfile

        def look(data):
            return f"{len(data)} {tempfile.gettempdir()}"

        say(start_runners().run.call_one(look, bytes(5_000_000)).get())
        input()
    """
    script = run(source, env={"TMPDIR": str(tmpdir), "MESH_RUNTIME_DIR": None})
    script.expect("5000000")
    directories = {path.parent for path in script.files()}
    assert {path.stat().st_mode & 0o777 for path in directories} == {0o700}
    script.enter()
    assert script.succeed() == [f"5000000 {tmpdir}"]
    assert [path for path in directories if path.exists()] + os.listdir(tmpdir) == []


def test_runtime_directory_that_is_too_long_is_named(run, tmp_path):
    directory = tmp_path / ("long" * 20)
    directory.mkdir()
    script = run("this_host()", env={"MESH_RUNTIME_DIR": str(directory)})
    assert script.wait() == 1
    assert f"ValueError: MESH_RUNTIME_DIR is {directory}" in script.stderr


def test_files_beside_the_script_are_importable_and_shadow_nothing_in_the_servers(run):
    script = run("""
        import uvloop

        with open("settings.py", "w") as file:
            file.write("def batch_size(): return 32")
        with open("uvloop.py", "w") as file:
            file.write("raise SystemExit('the wrong uvloop')")
        import settings

        say(start_runners().run.call_one(settings.batch_size).get())
    """)
    assert script.succeed() == ["32"]


def test_constructor_argument_argument_and_result_may_exceed_any_grpc_limit(new_procs):
    data = random.Random(0).randbytes(999_983) * 280
    archive = new_procs().spawn("archive", Archive, data)
    checksum, kept = archive.swap.call_one(data).get(WAIT)
    assert checksum == zlib.crc32(kept) == zlib.crc32(data)
