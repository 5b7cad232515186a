"""How the launcher's procs start: their templates, surroundings and threads."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from mesh_server.host.processes.launcher import IDLE_TEMPLATES
from mesh_server.host.processes.recipe import check_bind
from support import eventually, is_alive, launcher_host
from support.launcher_host import PAUSE, both_ways

host = launcher_host.host


@pytest.mark.parametrize(
    ("bind", "named"),
    [
        ({"cores": "0"}, "'cores'"),
        ({"cpus": "3-1"}, "'3-1'"),
        ({"cpus": ""}, "''"),
        ({"membind": "0,x"}, "'0,x'"),
        ({"cpus": 3}, "3"),
        ({"cpus": "0-99999999999"}, "99999999999"),
    ],
)
def test_a_malformed_bind_is_named(bind, named):
    with pytest.raises(ValueError, match=named):
        check_bind({"cpunodebind": "0-3,8", **bind})


@both_ways
def test_a_proc_has_its_own_surroundings(host, tmp_path, command):
    host.launch("say(0)", env={"EARLIER": "1"}, command=command).result()
    (tmp_path / "local_module.py").write_text("VALUE = 7")
    env = {"ODD": "a\udcffb", "TZ": "XYZ-3", "TMPDIR": str(tmp_path), "BIG": "x" * 100_000}
    code = """
        import local_module, tempfile, time
        say({
            "env": [os.environ.get(name) for name in ("ODD", "EARLIER", "PYTHONPATH")],
            "imports": [local_module.VALUE, os.environ["SET_BY_AN_IMPORT"]],
            "places": [os.getcwd(), tempfile.gettempdir(), sys.path[0]],
            "path": sys.path[1:],
            "zone": time.strftime("%Z"),
            "leader": os.getsid(0) == os.getpid(),
            "input": [sys.stdin.read(), sys.argv[1:]],
            "descriptors": sorted(os.listdir("/proc/self/fd")),
        })
    """
    paths = {"cwd": str(tmp_path), "sys_path": tuple(sys.path), "extra_path": (str(tmp_path),)}
    assert host.launch(code, env=env, command=command, **paths).result() == {
        "env": ["a\udcffb", None, None],
        "imports": [7, "yes"],
        "places": [str(tmp_path)] * 3,
        "path": sys.path,
        "zone": "XYZ",
        "leader": True,
        "input": ["", []],
        "descriptors": ["0", "1", "2", "3"],  # The last is the listing's own.
    }


@both_ways
def test_signals_that_the_host_agent_ignores_are_default_in_a_proc(host, command):
    code = """
        interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        others = map(signal.getsignal, (signal.SIGHUP, signal.SIGUSR1, signal.SIGCHLD))
        say([interrupts, list(others), signal.set_wakeup_fd(-1)])
    """
    before = {n: signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGUSR1)}
    try:
        proc = host.launch(code, command=command)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert proc.result() == [True, [signal.SIG_DFL] * 3, -1]


def test_only_load_time_variables_cost_a_template(host):
    def template(**env):
        return host.launch("say(os.getppid())", env=env, threads=len(env)).result()

    first = template()
    assert template(CUDA_VISIBLE_DEVICES="1", PYTEST_CURRENT_TEST="t", MESH_RANK="3") == first
    assert template(OMP_NUM_THREADS="3") != first
    assert os.getsid(first) == first


def test_idle_templates_are_retired_and_busy_ones_are_not(host, tmp_path):
    busy = host.launch(PAUSE)
    templates = [
        host.launch("say(os.getppid())", env={"PYTHONHASHSEED": str(seed)}).result()
        for seed in range(IDLE_TEMPLATES + 1)
    ]
    eventually(lambda: not psutil.pid_exists(templates[0]))
    assert all(map(is_alive, [busy.said(), busy.process.pid, *templates[1:]]))
    assert tmp_path.exists()


def test_a_script_that_wraps_the_interpreter_keeps_its_variables(host, tmp_path):
    wrapper = tmp_path / "python"
    wrapper.write_text('#!/bin/sh\nexport WRAPPED=1\nexec "$REAL" "$@"\n')
    wrapper.chmod(0o755)
    how = {"python": "./python", "cwd": str(tmp_path), "env": {"REAL": sys.executable}}
    assert host.launch("say(os.environ['WRAPPED'])", **how).result() == "1"


def test_procs_of_a_torch_template_differ_in_seeds_and_threads(host):
    code = """
        loaded = "torch" in sys.modules
        import numpy, random, torch
        counts = [torch.get_num_threads(), int(os.environ["OMP_NUM_THREADS"])]
        inherited = "OMP_NUM_THREADS" in proc_setup.inheritable_environment()
        torch.set_num_threads(5)
        proc_setup.follow_thread_setting()
        counts.append(torch.get_num_threads())
        os.environ["OMP_NUM_THREADS"] = "3"
        proc_setup.follow_thread_setting()
        torch.ones(300, 300) @ torch.ones(300, 300), numpy.ones((300, 300)) @ numpy.ones((300, 300))
        draws = [random.random(), numpy.random.rand(), torch.rand(4).sum().item()]
        say([loaded, inherited, [*counts, torch.get_num_threads()], draws, os.getppid()])
    """
    cpus = os.sched_getaffinity(0)
    bind = {"cpus": str(min(cpus))}
    free = host.launch(code, preload_torch=True, threads=2).result()
    bound = host.launch(code, preload_torch=True, threads=2, bind=bind).result()
    share = min(2, len(cpus))
    assert free[:3] == [True, False, [share, share, 5, 3]]
    assert bound[:3] == [True, False, [1, 1, 5, 3]]
    assert all(one != other for one, other in zip(free[3], bound[3], strict=True))
    assert free[4] == bound[4]

    code = """
        import torch
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index * index
        loader = torch.utils.data.DataLoader(
            Squares(), batch_size=4, num_workers=1, multiprocessing_context="spawn"
        )
        say([batch.tolist() for batch in loader])
    """
    assert host.launch(code, preload_torch=True).result() == [[0, 1, 4, 9]]


def test_a_proc_is_bound_to_its_node(host):
    if not Path("/sys/devices/system/node/node0").exists():
        pytest.skip("the kernel has no NUMA nodes")
    code = "say(open('/proc/self/numa_maps').readline().split()[1])"
    assert host.launch(code, bind={"membind": "0", "cpunodebind": "0"}).result() == "bind:0"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_takes_what_came_by_value(host, method):
    code = f"""
        import multiprocessing
        class Box:
            def __init__(self, value):
                self.value = value
        def double(box):
            return Box(box.value * 2)
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            say([[type(box) is Box, box.value] for box in pool.map(double, [Box(1), Box(2)])])
    """
    assert host.launch(code).result() == [[True, 2], [True, 4]]
