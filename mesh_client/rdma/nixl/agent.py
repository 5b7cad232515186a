"""The NIXL library, behind the few calls that buffers need."""

import contextlib
import functools
import importlib
import logging
import logging.config
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mesh_server.transport.bulk import in_place
from mesh_server.transport.bulk.layout import HOST, Layout

# How long the progress thread sleeps when nothing arrives. NIXL's Python wrapper gives it zero,
# which takes a whole core, so this module uses the classes beneath that wrapper.
_IDLE_MICROSECONDS = 100_000
_MAX_PEERS = 64  # An agent keeps a connection to each.


class NixlError(RuntimeError):
    """A call of NIXL failed."""


class Stretch(NamedTuple):
    """Adjacent bytes. `device` is a CUDA device's index, or `HOST`."""

    address: int
    size: int
    device: int


@functools.cache
def library() -> Any:
    """Import NIXL, and keep that from closing the program's log handlers, as it would."""
    from unittest import mock

    try:
        with (
            mock.patch.object(logging.config, "dictConfig"),
            mock.patch.object(logging, "raiseExceptions", logging.raiseExceptions),
        ):
            return importlib.import_module("nixl")
    except ImportError as error:
        raise ImportError(
            f"MESH_RDMA is 'nixl', but NIXL cannot be imported ({error}); install actormesh "
            "with its extra [nixl] on every host"
        ) from error


def extents_of(layout: Layout) -> list[Stretch]:
    """Return the memory to register for a layout. NIXL cannot search stretches that overlap."""
    pieces = [layout.piece(index) for index, _, _ in layout.parts(0, layout.size)]
    merged: list[Stretch] = []
    for device, start, size in sorted((p.device, p.address, p.extent) for p in pieces):
        last = merged[-1] if merged else None
        if last and last.device == device and start < last.address + last.size:
            merged[-1] = last._replace(size=max(last.size, start + size - last.address))
        else:
            merged.append(Stretch(start, size, device))
    return merged


class Agent:
    """A NIXL agent on UCX, for one thread at a time. Each call may raise `NixlError`.

    Its own thread serves other agents, without the GIL. Only `close` is sure to stop that, or an
    operation that was posted: over TCP, UCX checks no key and cancels nothing.
    """

    def __init__(self) -> None:
        nixl = self._nixl = library()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self.name = f"actormesh-{os.urandom(8).hex()}"
        self._agent = nixl.nixlAgent(self.name, config)
        self._peers: dict[str, bytes] = {}
        self._call("createBackend", "UCX", {})

    def close(self) -> None:
        """End its thread and its connections. Afterwards it touches no memory."""
        self._agent = None

    def register(self, stretches: Iterable[Stretch]) -> None:
        """Let NIXL, and any agent that learns of it, at some memory."""
        in_place.make_private()  # Or a later fork would part a message from its registered pages.
        for descriptors in self._registrations(stretches):
            self._call("registerMem", descriptors, [])

    def deregister(self, stretches: Iterable[Stretch]) -> None:
        """Undo `register`."""
        for descriptors in self._registrations(stretches):
            self._call("deregisterMem", descriptors, [])

    def metadata(self, stretches: Iterable[Stretch]) -> list[bytes]:
        """Return what another agent needs to reach registered memory of this one."""
        lists = self._registrations(stretches)
        return [self._call("getLocalPartialMD", descriptors, True, []) for descriptors in lists]

    def meet(self, peer: str, metadata: Sequence[bytes]) -> None:
        """Learn of one buffer of `peer`, in place of the last, whose keys may be void by now."""
        whole = b"".join(metadata)
        if self._peers.get(peer) == whole:
            return
        if peer in self._peers:
            self._forget(peer)
        elif len(self._peers) >= _MAX_PEERS:
            self._forget(next(iter(self._peers)))
        for part in metadata:
            self._call("loadRemoteMD", part)
        self._peers[peer] = whole

    def post(self, peer: str, pairs: Sequence[tuple[Stretch, Stretch]], *, write: bool) -> int:
        """Begin to copy between near and far stretches, each side of one kind of memory."""
        nixl = self._nixl
        near, far = (
            nixl.nixlXferDList(self._kind(side[0]), [(a, n, max(d, 0)) for a, n, d in side])
            for side in zip(*pairs, strict=True)
        )
        operation = nixl.NIXL_WRITE if write else nixl.NIXL_READ
        request: int = self._call("createXferReq", operation, near, far, peer, "", [])
        self._call("postXferReq", request, "")
        return request

    def has_finished(self, request: int) -> bool:
        """Whether what was posted is done. Once that is true, `request` is void."""
        if self._call("getXferStatus", request) == self._nixl.NIXL_IN_PROG:
            return False
        self._call("releaseXferReq", request)
        return True

    def _forget(self, peer: str) -> None:
        del self._peers[peer]
        with contextlib.suppress(NixlError):  # NIXL has forgotten a peer whose connection broke.
            self._call("invalidateRemoteMD", peer)

    def _registrations(self, stretches: Iterable[Stretch]) -> list[Any]:
        by_kind: dict[Any, list[tuple[int, int, int, str]]] = {}
        for each in stretches:
            entry = each.address, each.size, max(each.device, 0), ""
            by_kind.setdefault(self._kind(each), []).append(entry)
        return [self._nixl.nixlRegDList(kind, entries) for kind, entries in by_kind.items()]

    def _kind(self, stretch: Stretch) -> Any:
        return self._nixl.DRAM_SEG if stretch.device == HOST else self._nixl.VRAM_SEG

    def _call(self, method: str, *arguments: object) -> Any:
        """No frame may keep the agent, or `close` would not end it."""
        try:
            return getattr(self._agent, method)(*arguments)
        except Exception as error:  # NIXL's exceptions have no common base.
            problem = f"NIXL's {method} failed with {error}"
        raise NixlError(problem)
