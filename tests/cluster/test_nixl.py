"""Buffers between hosts through the real NIXL, which has only UCX's TCP on loopback here."""

import contextlib
import ctypes
import importlib.util
import os
import random
import signal
from pathlib import Path

import psutil
import pytest

from integration.test_rdma import Shelf, frozen, is_free, read, write
from mesh_client import ActorError, attach_to_workers
from mesh_client.calls.scope import here
from mesh_client.rdma import BufferLostError, RDMABuffer, TensorBundle
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk import registrations
from mesh_server.transport.bulk.exports import Export
from support import WAIT, eventually
from support.loopback_agents import Agent

UCX = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}

if not importlib.util.find_spec("nixl") and os.environ.get("CI") != "true":
    pytest.skip("needs the extra [nixl]", allow_module_level=True)


class Peer:
    """A proc on one of the hosts. This process itself never loads NIXL."""

    def __init__(self, host):
        self.procs = host.spawn_procs()
        self._shelf = self.procs.spawn("shelf", Shelf)
        self.pid = self.do(os.getpid)

    def start(self, function, *args):
        return self._shelf.run.call_one(lambda _: function(*args))

    def do(self, function, *args):
        try:
            return self.start(function, *args).get(WAIT)
        except ActorError as error:
            raise error.exception from error

    def ask(self, function):
        return self._shelf.run.call_one(function).get(WAIT)

    def register(self, data):
        return self._shelf.register.call_one(data).get(WAIT)

    def is_being_reached(self, buffer):
        return self.do(lambda: export_of(buffer).is_in_use())


def export_of(buffer):
    return Export(registrations.path_of(here().ctx.proc.job_dir, buffer._remote.id))


@pytest.fixture(scope="module")
def hosts(job):
    """The agents' environment lacks MESH_RDMA, so their procs get it from this process."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in UCX.items():
            patch.setenv(name, value)
        with Agent() as first, Agent() as second:
            patch.setenv("MESH_RDMA", "nixl")
            attached = attach_to_workers(workers=[first.address, second.address])
            yield [attached.slice(hosts=host) for host in range(2)]
            attached.stop().get(WAIT)


@pytest.fixture(scope="module")
def owner(hosts):
    return Peer(hosts[0])


@pytest.fixture(scope="module")
def reader(hosts):
    return Peer(hosts[1])


@pytest.mark.parametrize("size", [1, 33 * MIB + 1])
def test_bytes_are_read_and_written_in_place(owner, reader, size):
    old, new = random.randbytes(size), random.randbytes(size * 2 // 3)
    buffer = owner.register(old)
    assert reader.do(lambda: buffer.backend) == "nixl" != owner.do(lambda: buffer.backend)
    assert reader.do(read, buffer) == old
    reader.do(write, buffer, new)
    assert owner.ask(lambda shelf: shelf.data) == new + old[len(new) :]
    assert not owner.is_being_reached(buffer)
    reader.do(lambda: buffer.drop().get())
    assert owner.ask(is_free)
    with pytest.raises(BufferLostError, match="dropped"):
        reader.do(read, buffer)


def test_the_owner_may_hold_the_gil(owner, reader, tmp_path):
    def hold_the_gil():
        descriptor = os.open(gate, os.O_RDONLY)
        ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1)
        os.close(descriptor)

    os.mkfifo(gate := tmp_path / "gate")
    buffer, holding = owner.register(b"still"), owner.start(hold_the_gil)
    with open(gate, "wb"):
        reader.do(write, buffer, b"ch")
        assert reader.do(read, buffer) == b"chill" and not holding.done()
    holding.get(WAIT)


def test_a_bundle_with_strided_and_tied_tensors(owner, reader):
    def tensors(seed):
        import torch

        whole = torch.rand(300, 600, generator=torch.Generator().manual_seed(seed))
        square = whole[:, :300] + 1
        return {
            "left": whole[:, :200],
            "right": whole[:, 200:],
            "t": square.t(),
            "tied": square.t(),
        }

    def are_equal(found, seed):
        return all(found[name].equal(each) for name, each in tensors(seed).items())

    def register(shelf):
        shelf.data = tensors(1)
        return TensorBundle(shelf.data), TensorBundle(shelf.data)

    def read_and_write():
        strided, plain = tensors(2), {name: each.contiguous() for name, each in tensors(2).items()}
        twin.drop().get()
        for each in strided, plain:
            bundle.read_into(each).get()
        bundle.write_from({name: each.contiguous() for name, each in tensors(3).items()}).get()
        return bundle.backend, are_equal(strided, 1), are_equal(plain, 1)

    bundle, twin = owner.ask(register)
    assert reader.do(read_and_write) == ("nixl", True, True)
    assert owner.ask(lambda shelf: are_equal(shelf.data, 3))


def test_a_drop_cuts_off_a_writer_that_is_frozen_in_mid_transfer(owner, reader, tmp_path):
    def write_after_a_freeze():
        from mesh_client.rdma.nixl.agent import Agent

        def freeze_and_post(*args, **kwargs):
            Agent.post = post
            (tmp_path / "begun").touch()
            eventually((tmp_path / "dropped").exists)
            return post(*args, **kwargs)

        post, Agent.post = Agent.post, freeze_and_post
        return type(buffer.write_from(b"late").exception())

    kept = owner.do(lambda: RDMABuffer(b"other"))
    buffer = owner.register(b"mine")
    writing = reader.start(write_after_a_freeze)
    eventually((tmp_path / "begun").exists)
    owner.do(lambda: buffer.drop().get())
    (tmp_path / "dropped").touch()
    assert writing.get(WAIT) is BufferLostError
    assert owner.ask(lambda shelf: shelf.data) == b"mine"
    assert reader.do(read, kept) == b"other"


def test_an_owner_that_is_killed_under_a_read_is_lost(hosts, owner, reader, faults):
    mortal = Peer(hosts[0])
    buffer = mortal.register(bytes(MIB))
    assert reader.do(read, buffer) == bytes(MIB)
    with contextlib.suppress(psutil.NoSuchProcess), frozen(mortal.pid):
        reading = reader.start(lambda: buffer.read_into(bytearray(MIB)).exception())
        eventually(lambda: owner.is_being_reached(buffer))
        os.kill(mortal.pid, signal.SIGKILL)
    assert isinstance(reading.get(WAIT), BufferLostError)
    eventually(lambda: faults)
    with pytest.raises(BufferLostError, match="shelf"):
        reader.do(read, buffer)
    assert reader.do(read, owner.register(b"alive")) == b"alive"
    mortal.procs.stop().get(WAIT)


def test_mesh_toml_turns_it_on_and_the_log_handlers_survive(run, tmp_path):
    Path(tmp_path, "mesh.toml").write_text(
        'rdma = "NIXL"\n[hosts.far]\nkind = "process"\nhosts = 1\n'
    )
    script = run(f"""
        import logging, os
        from mesh_client.job import hosts_from_config
        from mesh_client.rdma import RDMABuffer
        from support import Runner

        def read(buffer):
            buffer.read_into(data := bytearray(4)).get()
            return buffer.backend, data.decode()

        os.environ.pop("MESH_RDMA", None)
        os.environ.update({UCX})
        logging.basicConfig(filename="{tmp_path}/log", filemode="w")
        far = hosts_from_config("far", "{tmp_path}/mesh.toml").spawn_procs().spawn("far", Runner)
        logging.warning(far.run.call_one(read, RDMABuffer(b"home")).get())
    """)
    assert script.wait() == 0, script.stderr
    assert "('nixl', 'home')" in Path(tmp_path, "log").read_text()
