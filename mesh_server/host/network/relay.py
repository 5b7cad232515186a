"""Carries frames between this host's procs and other hosts."""

import functools
import logging
from collections.abc import Callable

from mesh_api.v1.agent_pb2 import Contact
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, FRAME_KIND_ENDED, FRAME_KIND_HELLO, Frame
from mesh_api.v1.host_pb2 import Expect
from mesh_server.host.network.gathering import Gatherer
from mesh_server.model import descriptors
from mesh_server.model.clock import Clock
from mesh_server.model.countdown import when_all
from mesh_server.model.failures import unreached
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import REMEMBERED_ENDINGS
from mesh_server.model.recent import Recent
from mesh_server.model.wire import shape_from_proto, way_back
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link, Network

_LAST_FRAMES_SECONDS = 1.0  # A stream may still hold what its proc sent before it ended.
_REDIAL_SECONDS = 0.1

_log = logging.getLogger("actormesh")


class _Door:
    """The way to one life of a proc. Its link is the first that either end made."""

    def __init__(self, proc: ProcId) -> None:
        self.proc = proc
        self.contact: Contact | None = None
        self.link: Link | None = None
        self.dialling = False
        self.obstacle = ""
        """Why the link cannot be dialled yet."""


class _Tenants:
    """The ranks of one proc mesh that are on this host."""

    def __init__(self) -> None:
        self.name = ""
        self.generation = -1
        self.doors: dict[int, _Door] = {}
        self.early: list[tuple[Frame, Segment | None]] = []
        """Frames that came from a sender who heard of a generation before this host did."""


class Relay:
    """Runs on one loop. `link_to` gives the link to another host, whose frames go to `deliver`."""

    network: Network
    link_to: Callable[[int], Link]

    def __init__(self, clock: Clock, host: int) -> None:
        self._host = host
        self._clock = clock
        self._meshes: dict[int, _Tenants] = {}
        self._ended: Recent[int, None] = Recent(REMEMBERED_ENDINGS)
        self._sent_to: set[int] = set()
        self._links: set[Link] = set()
        self._gatherer = Gatherer(clock, lambda bundle: self._send_out(bundle, None))

    def accept(self, link: Link) -> None:
        """Take a link that a proc of this host dialled."""
        self._links.add(link)
        link.receiver = _FromProc(self, link)

    def expect(self, expect: Expect) -> None:
        """Learn of a generation of a mesh, and deliver what was waiting for that."""
        tenants = self._meshes.setdefault(expect.mesh, _Tenants())
        tenants.name, tenants.generation = expect.name, expect.generation
        for rank in expect.ranks:
            if old := tenants.doors.get(rank):
                self._shut(old)
            tenants.doors[rank] = _Door(ProcId(expect.mesh, rank, expect.generation))
        early, tenants.early = tenants.early, []
        for frame, segment in early:
            self.deliver(frame, segment)

    def on_listening(self, proc: ProcId, contact: Contact) -> None:
        """Connect to a proc, if frames are waiting for it."""
        if door := self._door(proc):
            door.contact = contact
            self._connect(door)

    def on_exited(self, proc: ProcId) -> None:
        """Send a proc's last answers on their way, and drop its link."""
        if door := self._door(proc):
            del self._meshes[proc.mesh].doors[proc.rank]
            self._shut(door)
        self._gatherer.reset()

    def when_delivered(self, then: Callable[[], object]) -> None:
        """Call `then` once other hosts have all that this host's procs have sent so far."""
        when_all([self.link_to(host).when_delivered for host in self._sent_to], then)

    def forget(self, mesh: int) -> None:
        """Drop a mesh that has ended. Frames that still come for it are dropped too."""
        self._ended[mesh] = None
        self._meshes.pop(mesh, None)

    def deliver(self, frame: Frame, segment: Segment | None) -> None:
        """Pass a frame from another host to the procs here that it is for."""
        mesh, generation = frame.proc_mesh, frame.generation
        if not mesh or mesh in self._ended:
            return
        tenants = self._meshes.get(mesh) or self._meshes.setdefault(mesh, _Tenants())
        if tenants.early or generation > tenants.generation:
            tenants.early.append((frame, segment))
            return
        doors = [door for door in _addressed(tenants, frame) if door.proc.generation <= generation]
        if frame.gather and len(doors) > 1:
            self._gatherer.expect(frame, len(doors))
        encoded = frame.SerializeToString()
        for door in doors:
            (door.link or self._dial(door)).send(encoded, segment)
            if door.obstacle and frame.call_id and frame.kind == FRAME_KIND_CALL:
                self._turn_away(frame, door, tenants.name)

    def close(self) -> None:
        """End the links to procs, and drop the frames that wait."""
        self._meshes.clear()
        for link in list(self._links):
            link.close("the host agent has stopped")

    def _from_proc(self, link: Link, frame: Frame, segment: Segment | None) -> None:
        if frame.kind == FRAME_KIND_HELLO:
            if door := self._door(ProcId.from_proto(frame.source)):
                door.link = door.link or link
        elif not self._gatherer.hold(frame):
            self._send_out(frame, segment)

    def _turn_away(self, call: Frame, door: _Door, mesh_name: str) -> None:
        """End the wait for a call. Its message keeps its place, as on a timeout."""
        answer = way_back(call, door.proc)
        answer.kind, answer.call_id, answer.rank = FRAME_KIND_ENDED, call.call_id, door.proc.rank
        answer.failure.CopyFrom(unreached(mesh_name, door.proc.rank, door.obstacle))
        if not self._gatherer.hold(answer):
            self._send_out(answer, None)

    def _send_out(self, frame: Frame, segment: Segment | None) -> None:
        hosts = list(frame.hosts)
        frame.ClearField("hosts")
        frame.source_host = self._host
        encoded = frame.SerializeToString()
        self._sent_to.update(hosts)
        for host in hosts:
            self.link_to(host).send(encoded, segment)

    def _door(self, proc: ProcId) -> _Door | None:
        door = self._meshes[proc.mesh].doors.get(proc.rank) if proc.mesh in self._meshes else None
        return door if door and door.proc == proc else None

    def _dial(self, door: _Door) -> Link:
        door.link, door.dialling = self.network.new_link(), True
        self.accept(door.link)
        door.link.send(Frame(kind=FRAME_KIND_HELLO, proc_mesh=door.proc.mesh).SerializeToString())
        self._connect(door)
        return door.link

    def _connect(self, door: _Door) -> None:
        """Wait for descriptors if need be. A link that failed to dial would drop every frame."""
        if not (door.dialling and door.contact and door.link) or door.link.closed:
            return
        was_stalled = bool(door.obstacle)
        door.obstacle = descriptors.why_no_link(door.contact.pid, "its host agent")
        if not door.obstacle:
            door.link.connect(door.contact.address)
            return
        if not was_stalled:
            _log.warning("messages wait, as a proc %s", door.obstacle)
        self._clock.call_later(_REDIAL_SECONDS, lambda: self._connect(door))

    def _shut(self, door: _Door) -> None:
        if link := door.link:
            link.catch_up()
            self._clock.call_later(_LAST_FRAMES_SECONDS, lambda: link.close("its proc has ended"))


def _addressed(tenants: _Tenants, frame: Frame) -> list[_Door]:
    doors, ranks = tenants.doors, frame.ranks
    if not ranks.sizes:
        return [doors[ranks.offset]] if ranks.offset in doors else []
    wanted = shape_from_proto(ranks).ndslice
    return [door for rank, door in doors.items() if rank in wanted]


class _FromProc:
    def __init__(self, relay: Relay, link: Link) -> None:
        self._relay, self._link = relay, link
        self.on_frame = functools.partial(relay._from_proc, link)

    def on_close(self, reason: str) -> None:
        self._relay._links.discard(self._link)
