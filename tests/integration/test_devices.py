"""GPUs given to procs. Host agents are told of GPUs as a scheduler would, and CUDA is imitated."""

import os
import sys
import time

import pytest

from mesh_client import Restart, default_bootstrap_cmd, proc_device, this_host
from mesh_client.job import ProcessJob
from mesh_client.spmd import setup_torch_elastic_env
from support import WAIT, Runner, ask, die, eventually, failure_of, values

VISIBLE = "CUDA_VISIBLE_DEVICES"

# The part of torch that chooses devices. As in CUDA, each thread has a current device of its own.
FAKE_TORCH = {
    "__init__.py": """
from torch import cuda
def device(kind, index=None): return kind, index
""",
    "cuda.py": """
import os, threading
_thread, _queued, _gpus = threading.local(), [], []
_lock, _started = threading.RLock(), threading.Event()
contexts = set()
def is_available(): return True
def is_initialized(): return _started.is_set()
def device_count(): return len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
def _lazy_call(function): function() if _gpus else _queued.append(function)
def init():
    with _lock:
        if not _gpus:
            _gpus.extend(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
            for function in _queued:
                function()
            _started.set()
def current_device():
    init()
    return getattr(_thread, "index", 0)
def set_device(index):
    init()
    _thread.index = index
    contexts.add(_gpus[index])
def allocate():
    index = current_device()
    contexts.add(_gpus[index])
    return _gpus[index]
""",
}


def write_fake_torch(folder):
    (folder / "torch").mkdir()
    for name, source in FAKE_TORCH.items():
        (folder / "torch" / name).write_text(source)


@pytest.fixture(scope="module")
def hosts(job, tmp_path_factory):
    """Two hosts, whose scheduler has given each the GPUs a, b, c and d."""
    write_fake_torch(folder := tmp_path_factory.mktemp("fake"))
    env = {VISIBLE: "GPU-a,GPU-b,GPU-c,GPU-d", "FAKE_TORCH": str(folder)}
    cluster = ProcessJob({"pool": 2}, env=env)
    yield cluster.state().pool
    cluster.kill()


def fake_cuda():
    sys.path.insert(0, os.environ["FAKE_TORCH"])
    import torch

    return torch.cuda


def allocate():
    """Return the GPU on which `device="cuda"` would put a tensor."""
    return fake_cuda().allocate().removeprefix("GPU-")


def gpus_of(runners):
    return "".join(values(runners.run.call(allocate)))


def test_resources_say_what_each_host_has_and_what_is_taken(hosts):
    with hosts.slice(hosts=1).spawn_procs({"gpus": 3}, name="judges", devices=[3, 1]):
        idle, used = hosts.resources().get(WAIT).values()
    assert (used.gpus, used.gpu_ids) == (4, ("GPU-a", "GPU-b", "GPU-c", "GPU-d"))
    assert (used.procs, used.taken_gpus) == (3, {1: ("judges",), 3: ("judges",)})
    assert (used.free_gpus, idle.free_gpus, idle.procs) == ([0, 2], [0, 1, 2, 3], 0)
    here = this_host().resources().get(WAIT).item()
    assert 1 <= here.cores == used.cores <= len(os.sched_getaffinity(0))
    assert here.memory == used.memory > 1 << 20


def test_meshes_share_a_host_and_give_their_gpus_back(hosts):
    with hosts.slice(hosts=0).spawn_procs(name="judge", devices=[1]):
        with hosts.spawn_procs({"gpus": 2}, name="trainers", devices="free") as procs:
            trainers = procs.spawn("trainers", Runner)
            assert gpus_of(trainers) == "acab"
            seen = values(trainers.run.call(os.getenv, VISIBLE))
            assert seen == ["GPU-a,GPU-c"] * 2 + ["GPU-a,GPU-b"] * 2
            with pytest.raises(RuntimeError, match=r"needs 2 GPUs.*1 free of 4.*'judge', 'train"):
                hosts.spawn_procs({"gpus": 2}, devices="free")
            with hosts.slice(hosts=1).spawn_procs({"n": 3}, devices=[1, 1, 3]) as sharing:
                assert gpus_of(sharing.spawn("generators", Runner)) == "bbd"
        free = [each.free_gpus for each in hosts.resources().get(WAIT).values()]
        assert free == [[0, 2, 3], [0, 1, 2, 3]]


def test_a_replacement_gets_its_old_gpu(hosts):
    host = hosts.slice(hosts=0)
    with host.spawn_procs(devices="free"):
        procs = host.spawn_procs({"gpus": 2}, devices="free", restart=Restart())
    with procs:
        runners = procs.spawn("runners", Runner)
        failure_of(runners.slice(gpus=1).run.call(die))
        assert gpus_of(runners) == "bc"


def test_every_actors_thread_has_the_procs_gpu_once_the_user_has_started_cuda(hosts):
    with hosts.slice(hosts=0).spawn_procs({"gpus": 3}) as procs:
        first, second = (procs.spawn(name, Runner).get(WAIT) for name in ("first", "second"))
        assert values(first.run.call(lambda: fake_cuda().is_initialized())) == [False] * 3
        assert gpus_of(second) == gpus_of(first) == gpus_of(procs.spawn("late", Runner)) == "abc"
        assert values(first.run.call(proc_device)) == [("cuda", index) for index in range(3)]
        contexts = values(first.run.call(lambda: fake_cuda().contexts))
        assert contexts == [{"GPU-a"}, {"GPU-b"}, {"GPU-c"}]
        chooser = first.slice(gpus=1)
        ask(chooser, lambda: fake_cuda().set_device(0))
        assert ask(chooser, proc_device) == ("cuda", 0)


def test_an_idle_actor_gets_the_gpu_even_if_cuda_is_slow_to_start(hosts):
    def start_slowly():
        fake_cuda()._lazy_call(lambda: time.sleep(0.2))  # As torch's seeding, it comes last.
        return allocate()

    with hosts.slice(hosts=0).spawn_procs({"gpus": 2}) as procs:
        starter, idle = (procs.spawn(name, Runner).get(WAIT) for name in ("starter", "idle"))
        assert "".join(values(starter.run.call(start_slowly))) == gpus_of(idle) == "ab"


def test_a_rank_of_mesh_run_touches_only_the_gpu_that_it_chooses(run, tmp_path):
    write_fake_torch(tmp_path)
    (script := tmp_path / "train.py").write_text(
        "import os, torch\n"
        "torch.cuda.set_device(int(os.environ['LOCAL_RANK']))\n"
        "os.write(1, f'{sorted(torch.cuda.contexts)}\\n'.encode())\n"
    )
    launcher = 'os.execv(sys.executable, [sys.executable, "-m", "mesh_client.cli", *sys.argv[1:]])'
    done = run(launcher, "run", "--nproc-per-node=2", script, env={VISIBLE: "GPU-a,GPU-b"})
    assert sorted(done.succeed()) == ["['GPU-a']", "['GPU-b']"]


def test_local_rank_is_the_procs_own_gpu_in_a_slice_too(hosts):
    def by_local_rank():
        cuda = fake_cuda()
        assert cuda.current_device() == int(os.environ["LOCAL_RANK"])
        return allocate()

    with hosts.slice(hosts=0).spawn_procs({"gpus": 4}) as procs:
        runners = procs.spawn("runners", Runner)
        setup_torch_elastic_env(procs.slice(gpus=slice(1, 4)))
        for half in (slice(0, 2), slice(2, 4)):
            setup_torch_elastic_env(procs.slice(gpus=half))
        assert "".join(values(runners.run.call(by_local_rank))) == "abcd"


def test_a_world_that_comes_too_late_to_hide_gpus_says_so(hosts, capsys):
    with hosts.slice(hosts=0).spawn_procs({"gpus": 2}) as procs:
        runners, output = procs.spawn("runners", Runner), []
        assert gpus_of(runners) == "ab"
        setup_torch_elastic_env(procs.slice(gpus=1))
        eventually(lambda: output.extend(capsys.readouterr()) or "cuda:0 is not" in "".join(output))
        assert gpus_of(runners) == "ab"


@pytest.mark.parametrize(
    ("devices", "error", "message"),
    [
        ("all", ValueError, 'must be "free" or a list'),
        ([], ValueError, r"not \[\]"),
        ([-1], ValueError, r"not \[-1\]"),
        (2, TypeError, "not 2"),
        (["0"], TypeError, "list of GPU numbers"),
        ([0, 4], ValueError, "GPU 4, but .* has 4 GPUs"),
    ],
)
def test_bad_devices_are_refused(hosts, devices, error, message):
    with pytest.raises(error, match=message):
        hosts.spawn_procs({"gpus": 2}, devices=devices)


def test_devices_and_the_variable_are_not_both_taken(hosts):
    command = default_bootstrap_cmd().with_env({VISIBLE: "0"})
    with pytest.raises(ValueError, match=f"either devices or {VISIBLE}"):
        hosts.spawn_procs(devices=[1], bootstrap_command=command)


needs_two_gpus = pytest.mark.skipif(not os.path.exists("/dev/nvidia1"), reason="needs two GPUs")


@pytest.mark.cuda
@needs_two_gpus
def test_tensors_land_on_the_receivers_gpu(new_procs):
    import torch

    def devices(tensor):
        return tensor.device.index, torch.ones(1, device="cuda").device.index

    runners = new_procs({"gpus": 2}).spawn("runners", Runner)
    assert values(runners.run.call(devices, torch.ones(3, device="cuda"))) == [(0, 0), (1, 1)]


@pytest.mark.cuda
@needs_two_gpus
def test_a_survivor_leaves_its_nccl_collective(new_procs, faults):
    def reduce():
        import torch

        from mesh_client.spmd import device_mesh

        total = torch.ones(1, device=device_mesh().device_type)
        torch.distributed.all_reduce(total)
        return total.item()

    runners = new_procs({"gpus": 2}).spawn("runners", Runner)
    assert values(runners.run.call(reduce)) == [2, 2]
    survivor = runners.slice(gpus=0)
    waiting = survivor.run.call_one(reduce)
    failure_of(runners.slice(gpus=1).run.call(die))
    waiting.exception(WAIT)
    assert ask(survivor, int) == 0
