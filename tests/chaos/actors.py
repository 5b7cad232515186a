"""The actors that traffic is sent to."""

import collections
import os
import subprocess
import threading
import time
import zlib

import numpy
import psutil

from mesh_client import Actor, context, current_rank, endpoint
from mesh_client.calls.scope import here
from mesh_client.rdma import BufferLostError
from mesh_client.rdma.transfer import Transfer

TRANSFER_SECONDS = 3.0

_gates = collections.defaultdict(threading.Event)


def digest(tensor):
    return zlib.crc32(numpy.asarray(tensor))


def announce(history):
    """A worker's bootstrap."""
    rank, life = current_rank().rank, context().actor_instance.generation
    forked = time.monotonic() - (time.time() - psutil.Process().create_time())  # Rounded down.
    history.record("born", process=os.getpid(), role="worker", rank=rank, life=life, forked=forked)


class Sink(Actor):
    """Records each message. With an `owner`, it is in a proc that another proc has spawned."""

    def __init__(self, history, owner=None):
        self._history = history
        self._rank = current_rank().rank
        self._kept = None
        if owner:
            history.record("born", process=os.getpid(), role="nested", owner=owner)
        else:
            self._child = subprocess.Popen(["sleep", "infinity"])
            history.record("born", process=self._child.pid, role="child", owner=os.getpid())

    @endpoint
    def note(self, sender, number, tensor=None, expected=None):
        self._history.record("ran", sender=sender, number=number, rank=self._rank)
        if tensor is not None:
            self._compare("a tensor that arrived", tensor, expected)
            if self._kept:
                self._compare("a tensor that was kept", *self._kept)
            tensor[self._rank :: 4096] += 1
            self._kept = tensor, digest(tensor)

    @endpoint
    def volley(self, sender, number):
        """The same under another name, by which a planted bug knows its frames."""
        self.note(sender, number)

    @endpoint
    def whereabouts(self):
        """All that a frame for this actor must say."""
        where = here()
        proc = where.ctx.proc
        return proc.job, proc.place.host, proc.id, where.owner.actor_mesh

    @endpoint
    def memory(self):
        return os.getpid(), psutil.Process().memory_info().rss

    @endpoint
    def open_gate(self, gate):
        _gates[gate].set()

    def _compare(self, what, tensor, expected):
        self._history.record("copy", what=what, expected=expected, found=digest(tensor))


class Borrower(Actor):
    """Reads and writes the buffers of others."""

    def __init__(self, history):
        self._history = history

    @endpoint
    def reverse(self, buffer, expected):
        """Return the digest of what it wrote back, or the error that kept it from the buffer."""
        data = bytearray(buffer.size())
        try:
            buffer.read_into(data, timeout=TRANSFER_SECONDS).get()
            self._history.record("copy", what="a read", expected=expected, found=digest(data))
            data.reverse()
            buffer.write_from(data, timeout=TRANSFER_SECONDS).get()
            path = Transfer(buffer._remote.job, TRANSFER_SECONDS).backend(buffer._remote)
        except (BufferLostError, TimeoutError) as error:
            return error
        self._history.record(f"{path} transfer")
        return digest(data)


class Sloth(Actor):
    """Takes no message until the `Sink` of its proc opens its gate."""

    @endpoint
    def wait(self, gate, ballast=b""):
        _gates[gate].wait()
