"""A proc: it carries out its coordinator's commands, and passes incoming frames to its parts."""

import asyncio
import collections
import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.agent_pb2 import Construct, Notice, ProcCommand, ProcEvent, Start, Supervise, View
from mesh_api.v1.common_pb2 import Casualty, Failure, Piece
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.agent.mailbox import Mailbox, MailboxConsumer
from mesh_server.agent.mailboxes import Mailboxes
from mesh_server.agent.peers import Peer, Peers
from mesh_server.agent.router import Router
from mesh_server.model import failures
from mesh_server.model.ids import CONTROLLER, ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MAX_DETAIL
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment, open_shared
from mesh_server.transport.codec import FlatPiece
from mesh_server.transport.tasks import Tasks

if TYPE_CHECKING:  # They load gRPC, which a script does not need until it starts a job.
    from mesh_server.agent.buffer_registry import BufferRegistry
    from mesh_server.agent.coordinator_client import CoordinatorClient

_CALL = frames.FRAME_KIND_CALL

FrameHandler = Callable[[Peer, Frame, Segment | None], None]


class Pickles(NamedTuple):
    """A pickled bootstrap or constructor call, in the pieces that came ahead of its command."""

    shared: list[FlatPiece]
    own: list[FlatPiece]
    """This rank's `per_rank` arguments."""


class ProcHandler(Protocol):
    """Runs the user's code for a proc. Called on the I/O loop, which it must not block."""

    def start(self, proc: "Proc", bootstrap: Pickles) -> None:
        """Run the bootstrap, and report `started` or `failed`."""

    def construct(self, mailbox: Mailbox, command: Construct, pickles: Pickles) -> MailboxConsumer:
        """Make an actor once the bootstrap has run, and report `started` or `failed`."""

    def supervise(self, command: Supervise) -> None:
        """Handle the failure of a mesh that was spawned outside any actor."""

    def exit(self) -> None:
        """End the proc, as the coordinator asked."""

    def abort(self, failure: Failure) -> None:
        """End the proc now: it has lost its job, or the runtime has hit a bug of its own."""


class Proc:
    """One member of a proc mesh. Use it on the I/O loop. Several can share a process."""

    place: Start
    """The proc's mesh and host. It is set before `started` is."""

    def __init__(
        self,
        me: ProcId,
        job_dir: JobDirectory,
        handler: ProcHandler,
        coordinator: "CoordinatorClient",
        emit: Callable[[ProcEvent], None],
    ) -> None:
        self.id = me
        self.job_dir = job_dir
        self.job = job_dir.job
        self.loop = asyncio.get_running_loop()
        self.coordinator = coordinator
        self.emit = emit
        """Tells the coordinator of an event. Any thread may call."""
        self.tasks = Tasks(self.on_error)
        self.peers = Peers(me, job_dir.link_socket(), self, emit)
        self.router = Router(me, self.peers, emit)
        self.mailboxes = Mailboxes(me.rank)
        self.buffers: BufferRegistry | None = None
        """The proc's one-sided buffers. A simulated proc has none."""
        self.actors: dict[int, MailboxConsumer] = {}
        """The actors that have not begun their cleanup, by the id of their mesh."""
        self.started = waiting.Flag()
        self.closed: Failure | None = None
        self._handler = handler
        self._pickles = Pickles([], [])
        routes, calls = self.router.routes, self.router.calls
        self._try_reply, self._on_reply = calls.try_reply, calls.on_reply
        self._frame_handlers: dict[int, FrameHandler] = {
            frames.FRAME_KIND_CALL: self.mailboxes.on_message,
            frames.FRAME_KIND_ITEM: self.mailboxes.on_message,
            frames.FRAME_KIND_CANCEL: self.mailboxes.on_cancel,
            frames.FRAME_KIND_RESUME: self.mailboxes.on_resume,
            frames.FRAME_KIND_YIELD: lambda _, frame, segment: calls.on_yield(frame, segment),
            frames.FRAME_KIND_UNWANTED: self.mailboxes.on_wanted,
            frames.FRAME_KIND_WANTED: self.mailboxes.on_wanted,
            frames.FRAME_KIND_WATCH: self.mailboxes.on_watch,
            frames.FRAME_KIND_CREDIT: routes.on_credit,
            frames.FRAME_KIND_STOPPING: routes.on_stopping,
            frames.FRAME_KIND_WIDEN: routes.on_widen,
            frames.FRAME_KIND_ENDED: routes.on_ended,
            frames.FRAME_KIND_PING: self._on_ping,
            frames.FRAME_KIND_BUNDLE: self._on_bundle,
        }
        self._command_handlers: dict[str, list[Callable[[Any], object]]] = collections.defaultdict(
            list,
            piece=[self._on_piece],
            start=[self._on_start],
            construct=[self._on_construct],
            constructed_through=[self.mailboxes.constructed_through],
            located=[self.peers.on_located],
            view=[self._on_view],
            supervise=[self._on_supervise],
            clean_up=[self._on_clean_up],
            close_mailbox=[self._on_close_mailbox],
            exit=[lambda _: handler.exit()],
        )

    def on_command(self, kind: str, handler: Callable[[Any], object]) -> None:
        """Also pass each command of one kind to `handler`. `kind` is a field of `ProcCommand`."""
        self._command_handlers[kind].append(handler)

    def on_frame_kind(self, kind: int, handler: FrameHandler) -> None:
        """Pass the frames of one kind to `handler`."""
        self._frame_handlers[kind] = handler

    def handle_command(self, command: ProcCommand) -> None:
        """Carry out a command of the coordinator or the host agent."""
        if kind := command.WhichOneof("kind"):
            for handle in self._command_handlers[kind]:
                handle(getattr(command, kind))

    def on_frame(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Pass a frame to the part that it is for."""
        if handle := self._frame_handlers.get(frame.kind):
            handle(peer, frame, segment)
        elif segment or not self._try_reply(frame):
            self._on_reply(frame, segment)

    def try_frame(self, peer: Peer | None, frame: Frame) -> bool:
        """Take a call or a result on the main thread, or return False to leave it to the loop."""
        if frame.kind != _CALL:
            return self._try_reply(frame)
        mailbox = self.mailboxes.by_mesh.get(frame.actor_mesh)
        return mailbox is not None and peer is not None and mailbox.try_put(peer, frame)

    def on_relayed_peer(self, proc: ProcId) -> None:
        """Follow the mesh of a sender on another host: no broken link will tell of its end."""
        if proc.mesh != CONTROLLER.mesh:
            self.router.routes.get(proc.mesh)

    def on_link_lost(self, peer: Peer, reason: str) -> None:
        """Learn that a direct link has ended."""
        if not self.closed:
            self.mailboxes.forget_sender(peer.id, peer.link)
            self.router.routes.on_link_lost(peer, reason)
            if peer.id.mesh != CONTROLLER.mesh and self.mailboxes.calls_from(peer.id.mesh):
                self.router.routes.get(peer.id.mesh)  # Its view will say whether the caller died.

    def on_link_stalled(self, proc: ProcId, reason: str) -> None:
        """Learn that a direct link cannot be dialled yet."""
        self.router.routes.on_link_stalled(proc, reason)

    def on_host_lost(self, reason: str) -> None:
        """Abort: without its host agent, a proc can reach neither the job nor other hosts."""
        self._abort(Casualty(summary=f"lost the coordinator or its host agent: {reason}"))

    def on_error(self, error: BaseException) -> None:
        """Abort, because the runtime's own code has raised. The owner gets the traceback."""
        detail = failures.printable("".join(traceback.format_exception(error)))
        if self.id != CONTROLLER or self.closed:  # The controller prints the failure's report.
            print(f"actormesh: internal error:\n{detail}", end="", file=sys.stderr, flush=True)
        self._abort(Casualty(summary="hit an internal error", detail=detail[-MAX_DETAIL:]))

    @property
    def flushed(self) -> bool:
        """Whether everything that the proc has sent has left this process."""
        has_backlog = any(route.backlog for route in self.router.routes.all())
        return not has_backlog and self.peers.flushed

    def close(self, failure: Failure) -> None:
        """End every call, link and mailbox."""
        if not self.closed:
            self.closed = failure
            self.router.routes.close(failure)
            self.peers.close()
            for mailbox in list(self.mailboxes.by_mesh.values()):
                mailbox.seal()
            while self.actors:  # Their threads end. The user's cleanup is skipped.
                self.actors.popitem()[1].clean_up()

    def _abort(self, casualty: Casualty) -> None:
        if not self.closed:
            casualty.rank = self.id.rank
            name = self.place.mesh_name if self.started.is_set else ""
            failure = Failure(mesh_name=name, of_procs=True, casualties=[casualty])
            self.close(failure)
            self._handler.abort(failure)

    def _on_ping(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        peer.send(Frame(kind=frames.FRAME_KIND_RESULT, call_id=frame.call_id, rank=self.id.rank))

    def _on_bundle(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        for part in frame.parts:
            self._on_reply(part, None)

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
        self._handler.start(self, self._take_pickles())
        self.started.set()

    def _on_construct(self, command: Construct) -> None:
        pickles = self._take_pickles()
        if mailbox := self.mailboxes.open(command.mesh):
            mailbox.consumer = self._handler.construct(mailbox, command, pickles)
            self.actors[command.mesh] = mailbox.consumer
        self.mailboxes.constructed_through(command.mesh)

    def _on_view(self, view: View) -> None:
        self.router.routes.on_view(view)
        self._excuse_calls_of_the_dead(view)
        for proc in self.peers.forget_relayed(view):
            self.mailboxes.forget_sender(proc)
        if view.generation:
            self.emit(ProcEvent(seen=View(mesh=view.mesh, generation=view.generation)))

    def _excuse_calls_of_the_dead(self, view: View) -> None:
        """Keep stops from waiting for calls whose callers have failed, been replaced or left."""
        first_live = {status.rank: status.generation + status.dead for status in view.statuses}
        has_left = view.ended.of_guest
        for call in self.mailboxes.calls_from(view.mesh) if first_live or has_left else ():
            caller = call.sender.peer.id
            if has_left or caller.generation < first_live.get(caller.rank, 0):
                call.excuse()

    def _on_supervise(self, command: Supervise) -> None:
        if not command.owner:
            self._handler.supervise(command)
        elif actor := self.actors.get(command.owner):
            actor.supervise(command)

    def _on_clean_up(self, actor_mesh: int) -> None:
        if actor := self.actors.pop(actor_mesh, None):
            actor.clean_up()

    def _on_close_mailbox(self, notice: Notice) -> None:
        self.mailboxes.close(notice.mesh, notice.failure)
