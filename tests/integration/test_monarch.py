"""What libraries that were written for Monarch find under `mesh run --monarch`."""

import sys
import textwrap

import pytest

from mesh_client.monarch import aliases, config
from mesh_client.monarch.names import MODULES


@pytest.fixture
def run_aliased(run, tmp_path):
    def run_aliased(source):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "mesh_client.cli", "run", "--monarch"]
        return run("os.execv(sys.argv[1], sys.argv[1:])", *command, tmp_path / "program.py")

    return run_aliased


@pytest.mark.parametrize("module", MODULES)
def test_every_name_in_the_table_exists(module):
    find = aliases.attribute_finder(module)
    assert [find(name) for name in find("__all__")]
    with pytest.raises(AttributeError, match=f"{module}' has no attribute 'absent'"):
        find("absent")


def test_settings_are_kept_and_restored():
    before = config.get_global_config()
    with config.configured(default_transport=config.ChannelTransport.TcpWithHostname) as now:
        assert now == before | {"default_transport": "tcp"}
        config.configure(tail_log_lines=5)
        assert config.get_runtime_config() == {"default_transport": "tcp", "tail_log_lines": 5}
    assert config.get_global_config() == before


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ({"tail_log_line": 5}, ValueError),
        ({"default_transport": config.ChannelTransport.MetaTlsWithHostname}, NotImplementedError),
        ({"rdma_allow_tcp_fallback": False}, NotImplementedError),
        ({"mesh_bootstrap_enable_pdeathsig": False}, NotImplementedError),
    ],
)
def test_a_setting_that_would_not_hold_is_refused_with_the_rest(setting, error):
    with pytest.raises(error, match=next(iter(setting))):
        config.configure(message_delivery_timeout="5m", **setting)
    assert config.get_runtime_config() == {}


def test_monarchs_members_work_in_the_script_and_in_procs(run_aliased):
    source = """
        import asyncio
        from monarch._src.actor.actor_mesh import ActorMesh, _context
        from monarch._src.actor.endpoint import EndpointProperty
        from monarch.actor import Actor, SupervisionError, context, endpoint, this_host
        from monarch.config import configure, get_global_config
        from monarch.job import ProcessJob

        class Base(Actor):
            @endpoint
            def facts(self):
                name = _context.get().actor_instance.actor_id.actor_name
                return name, get_global_config()["tail_log_lines"], self.facts._method.__name__

        class Policy(Base):
            def helper(self): ...

        async def main(hosts):
            async with hosts as entered:
                procs = entered.spawn_procs({"gpus": 2})
                policy: ActorMesh[Policy] = procs.spawn("policy.v2", Policy)
                one = policy.slice(hosts=0, gpus=1)
                print(*await one.facts.call_one(), *procs._labels)
                print(one._proc_mesh == procs, one._proc_mesh.host_mesh == hosts)
                one._proc_mesh = None
            try:
                await one.facts.call_one()
            except SupervisionError:
                print("stopped")

        print(_context.get(), ActorMesh[Policy].__origin__ is ActorMesh)
        print([n for n in dir(Policy) if isinstance(getattr(Policy, n), EndpointProperty)])
        print(context().actor_instance.actor_id.actor_name, this_host().is_fake_in_process)
        configure(tail_log_lines=7)
        asyncio.run(main(ProcessJob({"pool": 1}).state().pool))
    """
    assert run_aliased(source).succeed() == [
        "None True",
        "['facts']",
        "client False",
        "policy.v2 7 facts hosts gpus",
        "True True",
        "stopped",
    ]


def test_the_older_names_that_torchforge_imports_work_or_point_to_jobs(run_aliased):
    source = """
        import asyncio, os
        from monarch.actor import Actor, endpoint, proc_mesh
        from monarch.tools import commands
        from monarch.utils import setup_env_for_distributed

        class Reader(Actor):
            @endpoint
            def read(self):
                return os.environ["RANK"] + "@" + os.environ["MASTER_PORT"]

        async def main():
            procs = await proc_mesh(gpus=2)
            await setup_env_for_distributed(procs, master_addr="localhost", master_port=1234)
            reader = procs.spawn("reader", Reader)
            print(*(await reader.read.call()).values(), reader._class is Reader)

        asyncio.run(main())
        try:
            commands.kill("slurm:///job")
        except NotImplementedError as error:
            print("SlurmJob" in str(error))
    """
    assert run_aliased(source).succeed() == ["0@1234 1@1234 True", "True"]


def test_child_interpreters_get_the_same_monarch(run_aliased):
    source = """
        import multiprocessing, subprocess, sys
        from monarch.actor import Actor, ActorMesh, endpoint, this_host

        def in_subprocess():
            code = "from monarch.actor import Actor; print(Actor.__module__, end='')"
            return subprocess.check_output([sys.executable, "-c", code], text=True)

        def report():
            print(ActorMesh[Actor], flush=True)

        class Starter(Actor):
            @endpoint
            def start(self):
                return in_subprocess()

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=report)
            child.start(), child.join()
            print(in_subprocess())
            print(this_host().spawn_procs().spawn("starter", Starter).start.call_one().get())
    """
    generic, *modules = run_aliased(source).succeed()
    assert generic.startswith("mesh_client.") and modules == ["mesh_client.actors.actor"] * 2


def test_ranks_that_a_launcher_started_share_handles_through_a_store(run_aliased):
    source = """
        import multiprocessing, pickle, threading, time
        from pathlib import Path
        from monarch._src.spmd.host_mesh import host_mesh_from_store
        from monarch.actor import Actor, endpoint

        class Files:
            def set(self, key, value):
                path = Path(key.replace("/", "-"))
                path.with_suffix(".new").write_bytes(value.encode("latin1"))
                path.with_suffix(".new").rename(path)

            def get(self, key):
                while not (path := Path(key.replace("/", "-"))).exists():
                    time.sleep(0.01)
                return path.read_bytes()

        class Tally(Actor):
            ranks = ()

            @endpoint
            def add(self, *ranks):
                self.ranks += ranks
                return sorted(self.ranks)

        def main(rank, store=Files()):
            sizes = {"world_size": 3, "local_world_size": 3}
            hosts = host_mesh_from_store(store, rank=rank, local_rank=rank, **sizes)
            if hosts is None:
                pickle.loads(store.get("tally")).add.call_one(rank).get()
                if rank == 2:  # One rank leaves before the job's end, and one outlives it.
                    store.set("added", "")
                    store.get("ended")
                return
            tally = hosts.spawn_procs().spawn("tally", Tally)
            store.set("tally", pickle.dumps(tally).decode("latin1"))
            store.get("added"), store.get("left")
            print(tally.add.call_one().get(), flush=True)
            hosts.shutdown().get()

        if __name__ == "__main__":
            start = multiprocessing.get_context("spawn").Process
            first, last = [start(target=main, args=[rank]) for rank in (1, 2)]
            first.start(), last.start()
            threading.Thread(target=lambda: (first.join(), Files().set("left", ""))).start()
            main(0)
            Files().set("ended", "")
            last.join()
            print(first.exitcode, last.exitcode)
    """
    assert run_aliased(source).succeed() == ["[1, 2]", "0 0"]
