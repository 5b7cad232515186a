"""A proc: the object that joins a job, obeys its coordinator and sorts incoming frames."""

import asyncio
import collections
import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mesh_api.v1 import common_pb2
from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.agent_pb2 import (
    Construct,
    Contact,
    Notice,
    ProcCommand,
    ProcEvent,
    Start,
    Supervise,
    View,
)
from mesh_api.v1.common_pb2 import Casualty, Failure, Piece
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.agent.mailbox import Mailbox, MailboxConsumer
from mesh_server.agent.mailroom import Mailroom
from mesh_server.agent.peers import Peer, Peers
from mesh_server.agent.router import Router
from mesh_server.model.ids import CONTROLLER, ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.bulk.segments import Segment, open_shared
from mesh_server.transport.codec import FlatPiece
from mesh_server.transport.unix.main_thread_reader import MainThreadReader

if TYPE_CHECKING:  # It loads gRPC, which a script does not need until it starts a job.
    from mesh_server.agent.coordinator_client import CoordinatorClient

FrameHandler = Callable[[Peer, Frame, Segment | None], None]


class Pickles(NamedTuple):
    """The pieces that came ahead of a command."""

    shared: list[FlatPiece]
    own: list[FlatPiece]


class ProcHandler(Protocol):
    """Runs the user's code for a proc. Called on the I/O loop, which it must not block."""

    def start(self, proc: "Proc", bootstrap: Pickles) -> None:
        """Run the bootstrap, and report `started` or `failed`."""

    def construct(self, mailbox: Mailbox, command: Construct, pickles: Pickles) -> MailboxConsumer:
        """Make an actor once the bootstrap has run, and report `started` or `failed`."""

    def supervise(self, command: Supervise) -> None:
        """Handle a failure of something that was made outside any actor."""

    def exit(self) -> None:
        """End the proc, as the coordinator asked."""

    def abandon(self, failure: Failure) -> None:
        """Learn that the proc has lost its job."""


class Guests(Protocol):
    """Runs other procs inside this proc's process."""

    def embed(self, proc: ProcId) -> None:
        """Start one."""

    def evict(self, proc: ProcId) -> None:
        """End one now, and report `evicted`."""


class Proc:
    """Made on the I/O loop, where all its methods run. Several can share a process."""

    place: Start
    """Where the proc is. Set before `placed` is."""

    def __init__(
        self,
        me: ProcId,
        job_dir: JobDirectory,
        runner: ProcHandler,
        services: "CoordinatorClient",
        emit: Callable[[ProcEvent], None],
    ) -> None:
        self.id = me
        self.job_dir = job_dir
        self.job = job_dir.job
        self.loop = asyncio.get_running_loop()
        self.coordinator = services
        self.emit = emit
        """Tells the coordinator of an event. Any thread may call."""
        self.peers = Peers(me, job_dir.link_socket(), self, emit)
        self.router = Router(self.peers, emit)
        self.mailroom = Mailroom(me.rank)
        self.residents: dict[int, MailboxConsumer] = {}
        self.placed = threading.Event()
        self.closed: Failure | None = None
        self.observers: dict[str, list[Callable[[Any], object]]] = collections.defaultdict(list)
        """Who else is given each kind of command, by the name of its field in `ProcCommand`."""
        self.guests: Guests | None = None
        self.lookout: MainThreadReader | None = None
        """Through which the main thread can take answers itself."""
        self._runner = runner
        self._pickles = Pickles([], [])
        self._take, self._answer = self.router.calls.take_early, self.router.calls.answer
        self._frame_handlers: dict[int, FrameHandler] = {
            frames.FRAME_KIND_CALL: self.mailroom.on_call,
            frames.FRAME_KIND_ITEM: self.mailroom.on_item,
            frames.FRAME_KIND_CANCEL: self.mailroom.on_cancel,
            frames.FRAME_KIND_CREDIT: self.router.on_credit,
            frames.FRAME_KIND_ENDED: self.router.on_ended,
            frames.FRAME_KIND_PING: self._on_ping,
            frames.FRAME_KIND_BUNDLE: self._on_bundle,
        }

    def on_frame(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Pass a frame to the part that it is for."""
        if handle := self._frame_handlers.get(frame.kind):
            handle(peer, frame, segment)
        elif segment or not self._take(frame):
            self._answer(frame, segment)

    def on_relayed_peer(self, proc: ProcId) -> None:
        """Follow its mesh. No link will tell of its end, when what is kept for it must go."""
        if proc.mesh != CONTROLLER.mesh:
            self.router.route(proc.mesh)

    def on_link_lost(self, peer: Peer, reason: str) -> None:
        """Learn that a direct link has ended."""
        if not self.closed:
            self.mailroom.forget_sender(peer.id)
            self.router.on_link_lost(peer, reason)

    def on_link_stalled(self, proc: ProcId, reason: str) -> None:
        """Learn that a direct link cannot be dialled yet."""
        self.router.on_link_stalled(proc, reason)

    def on_host_lost(self, reason: str) -> None:
        """Give up: without its host agent, a proc can reach no other host and hears no news."""
        if not self.closed:
            summary = f"lost the coordinator or its host agent: {reason}"
            name = self.place.mesh_name if self.placed.is_set() else ""
            casualty = Casualty(rank=self.id.rank, summary=summary)
            failure = Failure(mesh_name=name, of_procs=True, casualties=[casualty])
            self.close(failure)
            self._runner.abandon(failure)

    def close(self, failure: Failure) -> None:
        """End every call, link and mailbox."""
        if not self.closed:
            self.closed = failure
            self.router.close(failure)
            self.peers.close()
            for mailbox in list(self.mailroom.mailboxes.values()):
                mailbox.seal()
            while self.residents:  # Their threads end. The user's cleanup is skipped.
                self.residents.popitem()[1].clean_up()

    def obey(self, command: ProcCommand) -> None:
        """Carry out a command of the coordinator or the host agent."""
        if kind := command.WhichOneof("kind"):
            for handle in (getattr(self, f"_on_{kind}", None), *self.observers[kind]):
                if handle:
                    handle(getattr(command, kind))

    def _on_ping(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        peer.send(Frame(kind=frames.FRAME_KIND_RESULT, call_id=frame.call_id, rank=self.id.rank))

    def _on_bundle(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        for part in frame.parts:
            self._answer(part, None)

    def _on_piece(self, piece: Piece) -> None:
        pieces = self._pickles.own if piece.HasField("rank") else self._pickles.shared
        if not piece.path:
            pieces.append(piece.data)
            return
        if segment := open_shared(piece.path, piece.bulk):
            with contextlib.suppress(OSError):  # Decoding then fails. A copy would not fit either.
                pieces.append(segment.map())
        self.emit(ProcEvent(mapped=segment is not None))

    def _take_pickles(self) -> Pickles:
        pickles, self._pickles = self._pickles, Pickles([], [])
        return pickles

    def _on_start(self, start: Start) -> None:
        self.place = start
        self.router.host = start.host
        self._runner.start(self, self._take_pickles())
        self.placed.set()

    def _on_construct(self, command: Construct) -> None:
        pickles = self._take_pickles()
        if mailbox := self.mailroom.open(command.mesh):
            mailbox.resident = self._runner.construct(mailbox, command, pickles)
            self.residents[command.mesh] = mailbox.resident
        self.mailroom.constructed_through(command.mesh)

    def _on_constructed_through(self, actor_mesh: int) -> None:
        self.mailroom.constructed_through(actor_mesh)

    def _on_located(self, contact: Contact) -> None:
        self.peers.on_located(contact)

    def _on_view(self, view: View) -> None:
        self.router.on_view(view)
        for proc in self.peers.forget_relayed(view):
            self.mailroom.forget_sender(proc)
        if view.generation:
            self.emit(ProcEvent(seen=View(mesh=view.mesh, generation=view.generation)))

    def _on_supervise(self, command: Supervise) -> None:
        if not command.owner:
            self._runner.supervise(command)
        elif resident := self.residents.get(command.owner):
            resident.supervise(command)

    def _on_drain(self, notice: Notice) -> None:
        self.mailroom.drain(notice.mesh, notice.failure)

    def _on_clean_up(self, actor_mesh: int) -> None:
        if resident := self.residents.pop(actor_mesh, None):
            resident.clean_up()

    def _on_close_mailbox(self, notice: Notice) -> None:
        self.mailroom.condemn(notice.mesh, notice.failure)

    def _on_embed(self, proc: common_pb2.ProcId) -> None:
        if self.guests:
            self.guests.embed(ProcId.from_proto(proc))

    def _on_evict(self, proc: common_pb2.ProcId) -> None:
        if self.guests:
            self.guests.evict(ProcId.from_proto(proc))

    def _on_exit(self, _: bool) -> None:
        self._runner.exit()
