"""The work of each case, written once for all systems. Results are in seconds or bytes."""

import importlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Listener
from pathlib import Path

from benchmarks import floors
from benchmarks.adapters import Workers, free_ports
from benchmarks.carriers import PAGES, carrier, new_tensor
from benchmarks.job import REMOTE_PROCS, Job, check
from benchmarks.timing import median_seconds, seconds
from benchmarks.trees import aged_tree
from benchmarks.worker import BUFFER_BYTES, checksum, pss_of, stamp

TORCH_PROCS = 8
BATCH_KEYS, BATCH_SHAPE = ("states", "actions", "rewards", "values"), (8, 128)
KILLS, KILLING_SECONDS = 7, 8.0
DDP_RANKS, DDP_STEPS, DDP_TURNS = 2, 10, 30


def import_to_first_reply(job: Job) -> float:
    """Everything a script waits for, `ray.init` and its like included. Must lead its trial."""
    return seconds(job.workers, 1)


def round_trip(job: Job) -> float:
    """One small call to one worker."""
    return _round_trip(job.workers(1))


def script_instance(job: Job) -> float:
    """One call whose argument and result are instances of a dataclass in the trial's `__main__`."""
    worker, settings = job.workers(1), sys.modules["__main__"].Settings

    def action(serial: int) -> None:
        check(worker.call_one("echo", settings(serial)).step, serial)

    return median_seconds(action, warm_ups=100, at_least=200)


def remote_round_trip(job: Job) -> float:
    """One small call to one worker behind a host agent."""
    return _round_trip(job.remote_workers().first(1))


def _round_trip(worker: Workers) -> float:
    def action(serial: int) -> None:
        check(worker.call_one("echo", serial), serial)

    return median_seconds(action, warm_ups=300, at_least=500)


def pipelined(job: Job, calls: int) -> float:
    """Many small calls to one worker, all sent before any reply is awaited."""
    worker, arguments = job.workers(1), list(range(calls))
    worker.pipeline("echo", arguments[: calls // 10])

    def action(_: int) -> None:
        check(worker.pipeline("echo", arguments), arguments)

    return median_seconds(action, warm_ups=0, at_least=1)


def awaited_calls(job: Job, at_once: int) -> float:
    """An async worker awaits a small call to another, or a `gather` of `at_once` of them."""
    return job.time_awaited_calls(at_once)


def batch_round_trip(job: Job) -> float:
    """A dict of small tensors goes to one worker, and comes back."""
    worker, way = job.workers(1, use_torch=True), carrier()
    batch = {key: importlib.import_module("torch").rand(BATCH_SHAPE) for key in BATCH_KEYS}
    last = batch[BATCH_KEYS[-1]].numpy()

    def action(serial: int) -> None:
        last[-1, -1] = serial
        reply = worker.call_one("echo_batch", {key: way.pack(each) for key, each in batch.items()})
        tensors = [way.unpack(reply[key], False) for key in BATCH_KEYS]
        check(tensors[-1].numpy()[-1, -1], serial)

    return median_seconds(action, warm_ups=100, at_least=200)


def mesh_call(job: Job, procs: int) -> float:
    """One small call to every worker."""
    return _mesh_call(job.workers(procs), procs)


def remote_mesh_call(job: Job) -> float:
    """One small call to every worker of several hosts."""
    return _mesh_call(job.remote_workers(), REMOTE_PROCS)


def _mesh_call(workers: Workers, procs: int) -> float:
    def action(serial: int) -> None:
        check(workers.call("echo", serial), [serial] * procs)

    return median_seconds(action, warm_ups=30, at_least=50)


def start(job: Job, procs: int, use_torch: bool = False) -> float:
    """From asking for the procs until each has replied. Must lead its trial.

    Every system has its servers up, and has run and stopped one worker without torch. The
    controller imports torch after that, so no system has had a chance to load it for a worker.
    """
    job.workers(1)
    job.stop_workers()
    if use_torch:
        importlib.import_module("torch")
    return seconds(lambda: job.workers(procs, use_torch=use_torch))


def start_torch_again(job: Job) -> float:
    """Like `start` with torch, once an earlier such mesh has come and gone."""
    job.workers(TORCH_PROCS, use_torch=True)
    job.stop_workers()
    return seconds(lambda: job.workers(TORCH_PROCS, use_torch=True))


def torch_proc_memory(job: Job) -> float:
    """The mean PSS of the procs. Must come before they handle large tensors."""
    return statistics.fmean(job.workers(TORCH_PROCS, use_torch=True).call("pss"))


def torch_job_memory(job: Job) -> float:
    """The PSS of every process in the trial's namespace: script, servers, templates and procs."""
    job.workers(TORCH_PROCS, use_torch=True)
    return sum(pss_of(name) for name in os.listdir("/proc") if name.isdecimal())


def first_tensor_argument(job: Job) -> float:
    """The first large tensor of a job, for which no memory is ready. Must come before others."""
    worker, tensor = job.workers(TORCH_PROCS, use_torch=True).first(1), new_tensor()
    return seconds(lambda: check(worker.call("consume", carrier().pack(tensor), False), [PAGES]))


def tensor_argument(job: Job, procs: int, write: bool) -> float:
    """A large tensor sent to `procs` workers, each of which touches every page."""
    return _tensor_argument(job.workers(TORCH_PROCS, use_torch=True).first(procs), procs, write)


def remote_broadcast(job: Job) -> float:
    """A large tensor sent to every worker of several hosts, each of which reads every page."""
    return _tensor_argument(job.remote_workers(), REMOTE_PROCS, write=False)


def _tensor_argument(workers: Workers, procs: int, write: bool) -> float:
    tensor = new_tensor()

    def action(serial: int) -> None:
        argument = workers.share(carrier().pack(stamp(tensor, serial)))
        check(workers.call("consume", argument, write), [PAGES + serial] * procs)

    return median_seconds(action, warm_ups=2, at_least=3)


def tensor_result(job: Job, write: bool) -> float:
    """A large tensor returned to the controller, which touches every page."""
    worker = job.workers(TORCH_PROCS, use_torch=True).first(1)

    def action(serial: int) -> None:
        check(checksum(worker.call_one("produce", serial), write), PAGES + serial)

    return median_seconds(action, warm_ups=2, at_least=3)


def buffer_read(job: Job) -> float:
    """One worker reads all of another's `RDMABuffer`, into memory that it has used before."""
    return _buffer_read(job.workers(2))


def remote_buffer_read(job: Job) -> float:
    """The same, between workers behind two host agents."""
    return _buffer_read(job.remote_workers())


def _buffer_read(workers: Workers) -> float:
    owner, reader = workers.first(1), workers.last()
    owner.call_one("allocate")
    reader.call_one("allocate")
    pull = reader.puller(owner)

    def action(serial: int) -> None:
        owner.call_one("mark", serial % 256)
        check(pull(), [serial % 256] * 2)

    return median_seconds(action, warm_ups=1, at_least=3)


def buffer_read_in_memcpys(job: Job) -> float:
    """The time of `buffer_read`, as a multiple of one thread's copy between warm pages."""
    return buffer_read(job) / floors.memcpy(job, BUFFER_BYTES)


def ddp_step(job: Job) -> float:
    """The time of a step that the controller calls for, as a multiple of one in torchrun's loop.

    Both sets of ranks live at once and take short turns, as the machine's speed drifts by more than
    the difference. They must report the same losses.
    """
    workers, [ours, theirs] = job.workers(DDP_RANKS, use_torch=True), free_ports(2)
    listener = Listener(family="AF_UNIX", backlog=DDP_RANKS)
    flags = [f"--nproc-per-node={DDP_RANKS}", "--master-addr=127.0.0.1", f"--master-port={theirs}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags]
    subprocess.Popen([*torchrun, "-m", "benchmarks.ddp", listener.address])
    workers.call("join_ranks", workers.call("pid", False), f"tcp://127.0.0.1:{ours}")
    ranks, called, looped = [listener.accept() for _ in range(DDP_RANKS)], [], []

    def call() -> None:
        called.extend(loss for _ in range(DDP_STEPS) for loss in workers.call("train"))

    def loop() -> None:
        for rank in ranks:
            rank.send(DDP_STEPS)
        looped.extend(loss for rank in ranks for loss in rank.recv())

    ratios = [seconds(call) / seconds(loop) for _ in range(1 + DDP_TURNS)]
    check(sorted(called), sorted(looped))
    return statistics.median(ratios[1:])


def operator_chain(job: Job, procs: int, operators: int) -> float:
    """Operators on a small distributed tensor, each on the last one's result, and a fetch."""
    torch = importlib.import_module("torch")
    mesh, fetch_shard = job.tensor_engine(procs)

    def action(serial: int) -> None:
        with mesh.activate():
            value = torch.full((4,), float(serial))
            for _ in range(operators):
                value = value + 1
        for shard in [fetch_shard(value, gpus=rank) for rank in range(procs)]:
            check(shard.get().tolist(), [serial + operators] * 4)

    return median_seconds(action, warm_ups=1, at_least=3)


def _median_of_kills(kill: Callable[[], float]) -> float:
    """Sample `KILLS` times, or as often as begins within `KILLING_SECONDS` of the first's end."""
    samples, deadline = [kill()], time.monotonic() + KILLING_SECONDS
    while len(samples) < KILLS and time.monotonic() < deadline:
        samples.append(kill())
    return statistics.median(samples)


def kill_to_error(job: Job) -> float:
    """From the SIGKILL of a worker that is running a call, until that call raises."""

    def kill() -> float:
        worker, death = job.mortal()
        pid = worker.call_one("pid", False)
        with tempfile.TemporaryDirectory() as folder:
            sign = Path(folder, "running")
            wait = worker.begin("hang", sign)
            while not sign.exists():
                time.sleep(0.01)
        start = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        try:
            wait()
        except death:
            return time.perf_counter() - start
        raise RuntimeError("a killed worker answered")

    return _median_of_kills(kill)


def kill_to_reply(job: Job) -> float:
    """From the SIGKILL of a worker that uses torch, until its replacement has used torch too."""
    importlib.import_module("torch")
    worker, death = job.mortal(restarts=KILLS)

    def kill() -> float:
        old, start = worker.call_one("pid", True), time.perf_counter()
        os.kill(old, signal.SIGKILL)
        try:
            new = worker.call_one("pid", True)
        except death:  # The call was sent before the death was known.
            new = worker.call_one("pid", True)
        check(new == old, False)
        return time.perf_counter() - start

    return _median_of_kills(kill)


def sync_one_edit(job: Job) -> float:
    """Edit one file of a large tree, and sync."""
    with aged_tree() as (source, names):
        workspace = source.with_name("workspace")
        sync = job.mirror(source, workspace)

        def action(serial: int) -> None:
            text = f"serial = {serial}\n"
            (source / names[serial]).write_text(text)
            sync()
            check((workspace / source.name / names[serial]).read_text(), text)

        return median_seconds(action, warm_ups=2, at_least=15)
