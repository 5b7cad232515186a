"""One-sided buffers, on every path that their bytes can take."""

import contextlib
import ctypes
import errno
import os
import pickle
import platform
import random
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil
import pytest

from mesh_api.v1 import memory_pb2, memory_pb2_grpc
from mesh_client import (
    Actor,
    ActorError,
    attach_to_workers,
    endpoint,
    local_proc_mesh,
    rdma,
    sim_proc_mesh,
    this_host,
)
from mesh_client.calls.scope import here
from mesh_client.rdma import BufferLostError, RDMAAction, RDMABuffer, TensorBundle
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk import registrations
from mesh_server.transport.bulk.layout import Layout
from mesh_server.transport.grpc import rpc
from support import WAIT, Runner, eventually
from support.loopback_agents import Agent

pytestmark = pytest.mark.usefixtures("job")

NETWORK = "grpc" if os.environ.get("MESH_TRANSPORT") == "grpc" else "tcp"
LARGE = 9 * MIB + 5
ROUTES = {
    # The owner's host, the reader's host, and the path. `sealed` forbids process_vm_readv.
    "one host": ("home", "home", "process_vm"),
    "one sealed host": ("sealed", "sealed", "shared_memory"),
    "from an agent": ("plain", "home", NETWORK),
    "from the controller's host": ("home", "plain", NETWORK),
    "from a sealed agent": ("sealed", "plain", NETWORK),
    "to a sealed agent": ("plain", "sealed", NETWORK),
}
PROCESS_VM_READV = {"x86_64": 310, "aarch64": 270}


class Shelf(Actor):
    @endpoint
    def register(self, data):
        self.data = bytearray(data)
        return RDMABuffer(memoryview(self.data))

    @endpoint
    def run(self, function, *args):
        return function(self, *args)


class Route(NamedTuple):
    host: Any
    procs: Any
    owner: Any
    reader: Any
    backend: str

    def register(self, data):
        return self.owner.register.call_one(data).get(WAIT)

    def ask(self, function, *args):
        return self.owner.run.call_one(function, *args).get(WAIT)

    def do(self, function, *args):
        try:
            return self.reader.run.call_one(function, *args).get(WAIT)
        except ActorError as error:
            raise error.exception from error


def read(buffer, timeout=WAIT):
    copy = bytearray(buffer.size())
    buffer.read_into(copy, timeout=timeout).get()
    return copy


def write(buffer, data, timeout=WAIT):
    buffer.write_from(data, timeout=timeout).get()


def contents(shelf):
    return shelf.data


def is_free(shelf):
    """A bytearray can be resized only when nothing has a view of it."""
    with contextlib.suppress(BufferError):
        shelf.data.append(0)
        return True


def whereabouts(_):
    proc = here().ctx.proc
    return os.getpid(), registrations.directory_of(proc.job_dir, proc.id)


def opened(buffer):
    return registrations.Registration(here().ctx.proc.job_dir, buffer._remote.id)


def sealed_agent():
    """Give this thread a seccomp filter, as containers do, and start an agent that inherits it."""
    readv, refuse, allow = PROCESS_VM_READV[platform.machine()], 0x50000 | errno.EPERM, 0x7FFF0000
    rules = [(0x20, 0, 0, 0), (0x15, 1, 0, readv), (0x15, 0, 1, readv + 1)]
    rules += [(6, 0, 0, refuse), (6, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    assert prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
    assert prctl(22, ctypes.c_ulong(2), program, zero, zero) == 0  # PR_SET_SECCOMP
    return Agent()


def siblings_may_read():
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    return not yama.exists() or int(yama.read_text()) <= (2 if os.geteuid() == 0 else 0)


@contextlib.contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        eventually(lambda: all(map(is_stopped, process.threads())))
        yield
    finally:
        process.resume()


def is_stopped(thread):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(thread.id).status() == psutil.STATUS_STOPPED
    return True


@pytest.fixture(scope="module")
def agents(job):
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(sealed_agent)
    with starting.result() as sealed, Agent() as plain:
        yield {"plain": plain, "sealed": sealed}


@pytest.fixture(scope="module")
def routes(agents):
    addresses = [agent.address for agent in agents.values()]
    remote = attach_to_workers(workers=addresses, ca="trust_all_connections")
    hosts = {"home": this_host(), "plain": remote.slice(hosts=0), "sealed": remote.slice(hosts=1)}
    procs = {name: host.spawn_procs() for name, host in hosts.items()}
    owners = {name: each.spawn("shelf", Shelf) for name, each in procs.items()}
    readers = {name: host.spawn_procs().spawn("reader", Runner) for name, host in hosts.items()}
    yield {
        name: Route(hosts[there], procs[there], owners[there], readers[near], backend)
        for name, (there, near, backend) in ROUTES.items()
    }
    remote.stop().get(WAIT)


@pytest.fixture(params=ROUTES)
def route(routes, request):
    return routes[request.param]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("size", [0, 3, LARGE])
def test_bytes_are_read_and_written_in_place(route, size):
    old, new = random.randbytes(size), random.randbytes(size * 2 // 3)
    buffer = route.register(old)
    assert (buffer.size(), buffer.owner.split(".")[0]) == (size, "shelf")
    assert len(pickle.dumps(buffer)) < 400
    assert route.do(read, buffer) == old
    route.do(write, buffer, new)
    assert route.ask(contents) == new + old[len(new) :]


@pytest.mark.parametrize("name", ["one host", "one sealed host"])
def test_a_long_copy_is_whole(routes, name):
    def pattern():
        return bytearray(range(251)) * (50 * MIB // 251)

    buffer = routes[name].ask(lambda _: RDMABuffer(pattern()))
    assert routes[name].do(lambda: read(buffer) == pattern())
    buffer.drop().get(WAIT)


def test_backend_names_the_path(route):
    refused = route.backend == "process_vm" and not siblings_may_read()
    backend = route.do(lambda buffer: buffer.backend, route.register(b"x"))
    assert backend == ("shared_memory" if refused else route.backend)


def test_a_busy_actor_holds_up_no_transfer(route):
    buffer = route.register(b"\0")
    busy = route.owner.run.call_one(lambda shelf: eventually(lambda: shelf.data[0]))
    assert route.do(read, buffer) == b"\0" and not busy.done()
    route.do(write, buffer, b"\7")
    assert busy.get(WAIT) == 7


@pytest.mark.skipif(not siblings_may_read(), reason="Yama forbids process_vm_readv")
@pytest.mark.parametrize("name", ["one host", "from an agent", "from the controller's host"])
def test_the_owners_process_need_not_run(routes, name):
    route = routes[name]
    buffer = route.register(b"still")
    with frozen(route.ask(whereabouts)[0]):
        route.do(write, buffer, b"ch")
        assert route.do(read, buffer) == b"chill"


def test_any_handle_can_drop_and_the_memory_is_let_go(route):
    buffer = route.register(b"soon gone")
    assert not route.ask(is_free)
    for _ in range(2):
        route.do(lambda: buffer.drop().get())
    assert route.ask(is_free)
    for attempt in (lambda: read(buffer), lambda: write(buffer, b"x")):
        with pytest.raises(BufferLostError, match=r"shelf.* was dropped"):
            route.do(attempt)


def test_no_write_lands_after_a_drop_that_races_it(route):
    def write_until_lost(buffer):
        with contextlib.suppress(BufferLostError):
            while True:
                write(buffer, b"\1" * LARGE)

    def drop_and_wipe(shelf, buffer):
        eventually(lambda: shelf.data[0])
        buffer.drop().get()
        shelf.data[:] = bytes(LARGE)

    buffer = route.register(bytes(LARGE))
    writing = route.reader.run.call_one(write_until_lost, buffer)
    route.ask(drop_and_wipe, buffer)
    writing.get(WAIT)
    assert route.ask(lambda shelf: shelf.data.count(1)) == 0


def test_a_drop_waits_for_a_copy_that_is_under_way(routes):
    route = routes["one host"]
    buffer = route.register(b"held")
    with opened(buffer) as registration, registration.held():
        dropping = buffer.drop()
        eventually(lambda: isinstance(buffer.read_into(bytearray(4)).exception(), BufferLostError))
        assert not route.ask(is_free) and not dropping.done()
    dropping.get(WAIT)
    assert route.ask(is_free)


def test_a_second_drop_waits_for_the_copy_too(routes):
    route = routes["one host"]
    buffer = route.register(b"held")
    with opened(buffer) as registration, registration.held():
        first = buffer.drop()
        eventually(lambda: isinstance(buffer.read_into(bytearray(4)).exception(), BufferLostError))
        assert isinstance(buffer.drop(timeout=0.3).exception(), TimeoutError)
    first.get(WAIT)
    buffer.drop().get(WAIT)


def test_another_process_with_the_owners_pid_is_not_touched():
    data = bytearray(b"mine")
    buffer = RDMABuffer(data)
    source = memoryview(b"your")
    with opened(buffer) as registration:
        registration._key = bytes(16)
        assert not registration.copy(0, Layout.of_view(source), 0, 4, write=True)
    assert data == b"mine"


def test_a_buffer_ends_with_its_actor(route):
    kept, other = route.register(b"kept"), route.procs.spawn("other", Shelf)
    buffer = other.register.call_one(b"gone").get(WAIT)
    other.stop().get(WAIT)
    with pytest.raises(BufferLostError, match="other"):
        route.do(read, buffer)
    assert route.do(read, kept) == b"kept"


def test_a_buffer_ends_with_its_proc_and_leaves_no_file(route, faults):
    procs = route.host.spawn_procs()
    shelf = procs.spawn("mortal", Shelf)
    buffer = shelf.register.call_one(b"gone").get(WAIT)
    pid, directory = shelf.run.call_one(whereabouts).get(WAIT)
    assert route.do(read, buffer) == b"gone" and directory.exists()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: faults)
    assert not directory.exists()
    for attempt in (lambda: read(buffer), lambda: write(buffer, b"x")):
        with pytest.raises(BufferLostError, match="mortal"):
            route.do(attempt)
    procs.stop().get(WAIT)


@pytest.mark.parametrize("name", ["one sealed host", "from a sealed agent"])
def test_nothing_lands_after_a_timeout(routes, name):
    def give_up(buffer):
        copy = sys.modules[__name__].copy = bytearray(4)
        futures = buffer.read_into(copy, timeout=0.3), buffer.write_from(b"late", timeout=0.3)
        return [type(future.exception()) for future in futures]

    route = routes[name]
    buffer = route.register(b"kept")
    with frozen(route.ask(whereabouts)[0]):
        assert route.do(give_up, buffer) == [TimeoutError] * 2
    assert route.do(read, buffer) == b"kept"
    assert route.do(lambda: sys.modules[__name__].copy) == bytes(4)
    assert list(route.do(whereabouts, None)[1].glob("*.window")) == []


def test_the_controllers_buffers_reach_other_hosts_and_procs_inside_it(routes):
    data = bytearray(b"home")
    buffer = RDMABuffer(data)
    routes["from a sealed agent"].do(write, buffer, b"c")
    with local_proc_mesh(gpus=1) as procs:
        guest = procs.spawn("guest", Runner)
        assert guest.run.call_one(read, buffer).get(WAIT) == data == b"come"
        registered = guest.run.call_one(RDMABuffer, bytearray(b"guest")).get(WAIT)
        assert read(registered) == b"guest"
    with pytest.raises(BufferLostError):
        read(registered)


def test_the_buffers_of_a_host_that_has_left_are_lost(routes):
    with Agent() as agent:
        host = attach_to_workers(workers=[agent.address], ca="trust_all_connections")
        buffer = host.spawn_procs().spawn("far", Shelf).register.call_one(b"far").get(WAIT)
        assert read(buffer) == b"far"
        host.stop().get(WAIT)
    for route in routes["one host"], routes["one sealed host"]:
        with pytest.raises(BufferLostError, match="host"):
            route.do(read, buffer)


def test_an_action_runs_in_order(route):
    def act(first, second):
        copy, after = bytearray(3), bytearray(3)
        action = RDMAAction().read_remote(copy, first).write_remote(second, copy)
        action.read_remote(after, second).submit().get()
        return after

    assert route.do(act, route.register(b"one"), route.register(b"two")) == b"one"


def test_an_action_refuses_buffers_of_two_jobs(run):
    script = run("""
        from mesh_client import shutdown_context
        from mesh_client.rdma import RDMAAction, RDMABuffer

        action = RDMAAction().read_remote(bytearray(1), RDMABuffer(b"x"))
        shutdown_context().get()
        action.read_remote(bytearray(1), RDMABuffer(b"y"))
    """)
    assert script.wait() == 1 and "belongs to another job" in script.stderr


def test_many_buffers_and_transfers_hold_no_descriptors(routes):
    def count_more(_):
        before = psutil.Process().num_fds()
        buffers = [RDMABuffer(bytes([number])) for number in range(50)]
        return buffers, psutil.Process().num_fds() - before

    buffers, more = routes["from an agent"].ask(count_more)
    assert more < 10
    copies = memoryview(bytearray(50))
    for future in [each.read_into(copies[at:]) for at, each in enumerate(buffers)]:
        future.get(WAIT)
    assert copies == bytes(range(50))


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda buffer: buffer.read_into(bytearray(3)), ValueError, "3 bytes is too small"),
        (lambda buffer: buffer.write_from(bytes(5)), ValueError, "5 bytes is too large"),
        (lambda buffer: buffer.read_into(bytes(4)), ValueError, "read-only"),
        (lambda buffer: buffer.read_into([0] * 4), TypeError, "not list"),
        (lambda buffer: buffer.write_from(b"", timeout=0), ValueError, "timeout"),
        (lambda buffer: RDMAAction().read_remote(buffer, bytearray(4)), TypeError, "comes first"),
        (lambda _: RDMABuffer(b"fixed").write_from(b"x"), ValueError, "read-only"),
        (lambda _: RDMABuffer(memoryview(bytes(4))[::2]), ValueError, "contiguous"),
    ],
)
def test_a_mistake_raises_before_anything_starts(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake(RDMABuffer(bytearray(4)))


@pytest.mark.parametrize("of_the_owner", [False, True])
def test_the_service_refuses_a_step_that_is_outside_the_buffer_or_late(of_the_owner):
    data, proc = bytearray(b"safe"), here().ctx.proc
    name, later = RDMABuffer(memoryview(data)[:2])._remote.id, time.monotonic() + WAIT
    steps = [
        (grpc.StatusCode.INVALID_ARGUMENT, {"offset": 1, "size": 2, "expiry": later}),
        (grpc.StatusCode.INVALID_ARGUMENT, {"size": 1, "expiry": later}),
        (grpc.StatusCode.FAILED_PRECONDITION, {"size": 2, "expiry": time.monotonic()}),
    ]
    with rpc.blocking_channel(
        proc.job_dir.grpc_socket(proc.id if of_the_owner else None)
    ) as channel:
        for code, fields in steps:
            step = memory_pb2.ApplyRequest(
                buffer=name, operation=memory_pb2.OPERATION_WRITE, data=b"XX", **fields
            )
            assert memory_pb2_grpc.MemoryStub(channel).Apply.future(step).code() is code
    assert data == b"safe"


def test_a_simulated_proc_says_that_it_cannot_register():
    with sim_proc_mesh(hosts=1, gpus=1) as procs, pytest.raises(ActorError, match="simulated"):
        procs.spawn("shelf", Shelf).register.call_one(b"x").get(WAIT)


def new_model(torch, width=3):
    return torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width))


def test_a_bundle_carries_a_model_to_another_host(torch, routes):
    source, target = new_model(torch), new_model(torch)
    bundle = TensorBundle(source.state_dict())
    source(torch.randn(5, 2))
    bundle.read_into(target.state_dict()).get(WAIT)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)

    def add_one(state):
        bundle.read_into(state).get()
        bundle.write_from({name: each + 1 for name, each in state.items()}).get()

    routes["from the controller's host"].do(add_one, new_model(torch).state_dict())
    expected = {name: each + 1 for name, each in target.state_dict().items()}
    torch.testing.assert_close(dict(source.state_dict()), expected, rtol=0, atol=0)
    assert bundle.size() == sum(each.nbytes for each in expected.values())
    bundle.drop().get(WAIT)
    assert isinstance(bundle.read_into(expected).exception(WAIT), BufferLostError)


def weights(seed):
    """Tensors of over one step, and more small ones than one system call takes."""
    import torch

    noise = torch.Generator().manual_seed(seed)
    whole = {"matrix": (1100, 1024), "wide": (700, 2000), "grid": (4, 5, 6)}
    whole |= {f"bias{number}": (number % 9,) for number in range(1500)}
    return {name: torch.rand(shape, generator=noise) for name, shape in whole.items()}


VIEWS = {
    "plain": lambda each: each[..., : each.shape[-1] // 2].contiguous(),
    "column shard": lambda each: each[..., : each.shape[-1] // 2],
    "transposed": lambda each: VIEWS["plain"](each).transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda each: each[..., 1::2],
}


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("one host", "every other", "transposed"),
        ("from the controller's host", "column shard", "plain"),
        ("from the controller's host", "transposed", "plain"),
        ("from the controller's host", "plain", "column shard"),
        ("from a sealed agent", "transposed", "transposed"),
    ],
)
def test_a_bundle_takes_strided_tensors_on_either_side(torch, routes, name, theirs, ours):
    def views(kind, seed):
        return {name: VIEWS[kind](each) for name, each in weights(seed).items()}

    def are_equal(found, expected):
        return all(found[name].equal(expected[name]) for name in expected)

    def register(shelf):
        shelf.data = views(theirs, 1)
        return TensorBundle(shelf.data)

    def read_and_write(bundle):
        bundle.read_into(found := views(ours, 2)).get()
        bundle.write_from(views(ours, 3)).get()
        return are_equal(found, views(theirs, 1))

    route = routes[name]
    bundle = route.ask(register)
    assert route.do(read_and_write, bundle)
    assert route.ask(lambda shelf: are_equal(shelf.data, views(ours, 3)))
    bundle.drop().get(WAIT)


def test_local_memory_cannot_move_until_its_transfer_has_ended(torch, routes, agents):
    route, target = routes["from an agent"], torch.zeros(MIB, dtype=torch.uint8)
    buffer = route.register(b"\7" * MIB)
    with frozen(agents["plain"].process.pid):
        first, second = buffer.read_into(target), buffer.read_into(target)
        for move in (
            lambda: target.view(-1).resize_(2 * MIB),
            lambda: target.untyped_storage().resize_(0),
            target.share_memory_,
        ):
            with pytest.raises(RuntimeError, match=r"not resizable|part of a transfer"):
                move()
    assert first.get(WAIT) is second.get(WAIT) is None
    assert target.resize_(2 * MIB).share_memory_()[:MIB].eq(7).all()


def test_a_script_hears_of_unread_errors_and_once_of_unused_rdma_devices(run, agents, tmp_path):
    (tmp_path / "devices/mlx5_0").mkdir(parents=True)
    script = run(f"""
        import os, pathlib
        from mesh_client import attach_to_workers
        from mesh_client.rdma import RDMABuffer
        from support import Runner, eventually

        def read(buffer):
            from mesh_client.rdma import settings
            settings._DEVICES = pathlib.Path("{tmp_path}/devices")
            buffer.read_into(bytearray(1)).get()
            os.environ["MESH_RDMA"] = "Off"
            assert not settings.unused_devices()

        os.environ.pop("MESH_RDMA", None)
        hosts = attach_to_workers(workers={[agent.address for agent in agents.values()]})
        buffer = RDMABuffer(bytearray(1))
        hosts.spawn_procs().spawn("readers", Runner).run.call(read, buffer).get()
        buffer.drop().get()
        eventually(buffer.write_from(b"x").done)
    """)
    assert script.wait() == 0, script.stderr
    assert script.stderr.count("has RDMA devices (mlx5_0)") == 1
    assert "nobody read" in script.stderr and "is lost" in script.stderr


def test_an_unknown_rdma_setting_is_refused(monkeypatch):
    monkeypatch.setenv("MESH_RDMA", "verbs")
    with pytest.raises(ValueError, match="MESH_RDMA is 'verbs'; it must be 'nixl' or 'off'"):
        RDMABuffer(b"x")


def test_the_page_names_everything_and_importing_loads_no_torch():
    page = (Path(__file__).parents[2] / "docs/reference/buffers.md").read_text()
    members = [name for each in rdma.__all__ for name in vars(getattr(rdma, each))]
    assert [name for name in rdma.__all__ + members if name[0] != "_" and name not in page] == []
    script = "import sys, mesh_client.rdma; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
