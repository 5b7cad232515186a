"""torchrun's variables, and programs run under them."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import pytest

from mesh_client import ActorError
from mesh_client.spmd import (
    AddrType,
    SPMDActor,
    setup_torch_elastic_env,
    setup_torch_elastic_env_async,
)
from support import WAIT, Runner, values

pytestmark = pytest.mark.procs

RANKS = ("RANK", "LOCAL_RANK", "GROUP_RANK")
SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
MASTER = ("MASTER_ADDR", "MASTER_PORT")

# Writes what it sees to a file named after its rank, in the directory that is its first argument.
WITNESS = """
import json, os, pathlib, sys
import neighbour
seen = [__name__, sys.argv, neighbour.WORD, os.environ["MASTER_PORT"]]
pathlib.Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps(seen))
"""


def variables(procs, *names):
    """The values of the variables on each rank, joined by spaces, with "-" for one not set."""
    runners = procs.spawn("readers", Runner)
    seen = values(runners.run.call(lambda: " ".join(os.getenv(name, "-") for name in names)))
    runners.stop().get(WAIT)
    return seen


@pytest.fixture
def witness(tmp_path):
    (tmp_path / "neighbour.py").write_text("WORD = 'next door'")
    (tmp_path / "witness.py").write_text(WITNESS)
    return tmp_path / "witness.py"


@pytest.fixture
def launcher(new_procs):
    return new_procs().spawn("launcher", SPMDActor)


def test_a_hosts_dimension_imitates_machines_in_any_view(new_procs):
    procs = new_procs({"hosts": 2, "slot": 3})
    setup_torch_elastic_env(procs.flatten("r").split(r=("dp", "tp"), tp=2), "localhost", 1234)
    assert variables(procs, *RANKS) == ["0 0 0", "1 1 0", "2 2 0", "3 0 1", "4 1 1", "5 2 1"]
    assert variables(procs, *SIZES, *MASTER) == ["6 3 2 localhost 1234"] * 6
    assert variables(procs, "ROLE_RANK", "ROLE_WORLD_SIZE") == [f"{n} 6" for n in range(6)]


def test_all_other_dimensions_of_a_host_are_local(new_procs):
    procs = new_procs({"dp": 2, "tp": 1})
    setup_torch_elastic_env(procs)
    assert variables(procs, *RANKS, *SIZES) == ["0 0 0 2 2 1", "1 1 0 2 2 1"]


def test_slice_is_a_world_of_its_own(new_procs):
    procs = new_procs({"row": 2, "col": 2})
    setup_torch_elastic_env(procs.slice(col=1))
    assert variables(procs, "RANK", "WORLD_SIZE") == ["- -", "0 2", "- -", "1 2"]


def test_mesh_with_no_dimensions_is_a_world_of_one(new_procs):
    procs = new_procs()
    setup_torch_elastic_env(procs)
    assert variables(procs, *RANKS, *SIZES) == ["0 0 0 1 1 1"]


def test_async_setup_gives_all_ranks_one_free_port(new_procs):
    procs = new_procs({"n": 2})
    asyncio.run(setup_torch_elastic_env_async(procs))
    (master,) = set(variables(procs, *MASTER))
    address, port = master.split()
    with socket.create_server((address, int(port))) as server:
        assert server.getsockname() == ("127.0.0.1", int(port))


def test_address_and_port_default_separately_and_setup_can_be_repeated(new_procs):
    procs = new_procs()
    setup_torch_elastic_env(procs, master_port=1234, use_ipaddr=AddrType.IPv4)
    assert variables(procs, *MASTER) == ["127.0.0.1 1234"]
    setup_torch_elastic_env(procs, master_addr="localhost")
    address, port = variables(procs, *MASTER)[0].split()
    assert address == "localhost" and int(port) not in (0, 1234)


def test_bad_settings_are_named(new_procs):
    procs = new_procs()
    with pytest.raises(ValueError, match="not 70000"):
        setup_torch_elastic_env(procs, master_port=70000)
    with pytest.raises(TypeError, match="AddrType, not 'IPv4'"):
        setup_torch_elastic_env(procs, use_ipaddr="IPv4")
    with pytest.raises(ValueError, match=r"127\.0\.0\.1.*IPv6.*pass master_addr"):
        setup_torch_elastic_env(procs, use_ipaddr=AddrType.IPv6)


def test_torch_forms_a_process_group_from_the_variables(new_procs):
    def gather_ranks():
        import torch.distributed as dist

        dist.init_process_group("gloo")
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, dist.get_rank())
        dist.destroy_process_group()
        return ranks, dist.is_torchelastic_launched()

    procs = new_procs({"n": 2})
    setup_torch_elastic_env(procs)
    assert values(procs.spawn("ranks", Runner).run.call(gather_ranks)) == [([0, 1], True)] * 2


@pytest.mark.parametrize("as_module", [False, True])
def test_program_runs_as_python_would_run_it(new_procs, witness, tmp_path, as_module):
    procs = new_procs({"n": 2})
    launchers, runners = procs.spawn("launchers", SPMDActor), procs.spawn("runners", Runner)
    if as_module:
        values(runners.run.call(os.chdir, tmp_path))
    before = values(runners.run.call(lambda: (sys.argv, sys.path)))
    program, args = ["-m", "witness"] if as_module else [str(witness)], [str(tmp_path), "a b", "-m"]

    assert values(launchers.main.call("127.0.0.1", 1234, program + args)) == [True, True]

    seen = [json.loads((tmp_path / rank).read_text()) for rank in "01"]
    assert seen == [["__main__", [str(witness), *args], "next door", "1234"]] * 2
    assert values(runners.run.call(lambda: (sys.argv, sys.path))) == before


def test_an_actor_holds_a_port_and_sets_its_variables_at_each_call(new_procs):
    procs = new_procs()
    launcher, runner = procs.spawn("launcher", SPMDActor), procs.spawn("runner", Runner)
    address, port = launcher.get_host_port.call_one().get(WAIT)
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind((address, port))
    for _ in range(2):
        launcher.setup_env.call_one(address, port).get(WAIT)
        assert values(runner.run.call(lambda: os.environ.pop("MASTER_PORT"))) == [str(port)]


def test_only_status_zero_is_success(launcher, tmp_path):
    def run(source):
        (tmp_path / "script.py").write_text(source)
        return launcher.main.call_one("127.0.0.1", 1234, [str(tmp_path / "script.py")]).get(WAIT)

    with pytest.raises(ActorError, match="exited with 3"):
        run("raise SystemExit(3)")
    with pytest.raises(ActorError, match="exited with 'no data'"):
        run("raise SystemExit('no data')")
    with pytest.raises(ActorError, match="division by zero"):
        run("1 / 0")
    assert run("raise SystemExit(0)") is True
    assert run("raise SystemExit") is True


def test_missing_program_is_named(launcher):
    for script_args, message in [
        ([], "script_args must be"),
        (["-m"], "script_args must be"),
        ("train.py", "script_args must be"),
        (["absent.py"], r"No such file.*absent\.py"),
        (["-m", "absent"], "No module named absent"),
    ]:
        with pytest.raises(ActorError, match=message):
            launcher.main.call_one("127.0.0.1", 1234, script_args).get(WAIT)


def test_importing_spmd_does_not_import_torch():
    script = "import sys, mesh_client.spmd; print('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=WAIT)
    assert output == "False\n"
