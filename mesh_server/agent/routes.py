"""What one sender knows about a proc mesh, and its plans for reaching ranks. No I/O happens here.

Only the I/O loop changes a route, and any thread may read it. So that no lock is needed, views and
plans are immutable: a change makes a new one.
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from mesh_api.v1.agent_pb2 import View
from mesh_api.v1.common_pb2 import Failure
from mesh_server.agent.credit import Account, Window
from mesh_server.model.host_table import HostTable
from mesh_server.model.ids import ProcId
from mesh_server.model.shape import Shape
from mesh_server.model.weak_table import WeakTable
from mesh_server.transport.link import Link


class RankState(NamedTuple):
    """The latest proc of one rank."""

    generation: int
    is_dead: bool
    failure: Failure
    """What ended this proc or, if it is alive, the one that it replaced."""


_FIRST_PROC = RankState(0, False, Failure())


class MeshView(NamedTuple):
    """A proc mesh at one moment: where its ranks are, and which have died or been replaced."""

    mesh: int
    name: str = ""
    generation: int = 0
    table: HostTable = HostTable((), 0)
    states: Mapping[int, RankState] = {}
    """Ranks that are not listed are alive, in generation zero."""
    ended: Failure | None = None
    is_relayed: bool = False
    """Whether it is a guest on another machine, which only its host agent has a link to."""

    @property
    def is_placed(self) -> bool:
        """Whether the mesh has its hosts."""
        return bool(self.table.hosts)

    def proc(self, rank: int) -> ProcId:
        """Return the id of a rank's latest proc."""
        return ProcId(self.mesh, rank, self.states.get(rank, _FIRST_PROC).generation)

    def updated(self, update: View) -> "MeshView":
        """Return this view with the coordinator's latest changes."""
        states = dict(self.states)
        for status in update.statuses:
            known = states.get(status.rank, _FIRST_PROC).generation
            if status.dead or status.generation > known:
                generation, failure = max(known, status.generation), update.failures[status.failure]
                states[status.rank] = RankState(generation, status.dead, failure)
        table = HostTable(list(update.hosts), update.size)
        return MeshView(
            self.mesh, update.name, update.generation, table, states, is_relayed=update.is_relayed
        )

    def without(self, proc: ProcId, failure: Failure) -> "MeshView":
        """Return this view with `proc` dead."""
        dead = RankState(proc.generation, True, failure)
        return self._replace(states={**self.states, proc.rank: dead})

    def losses_since(self, older: "MeshView", ranks: Iterable[int]) -> dict[int, Failure]:
        """Return those of `ranks` whose procs have died or been replaced since `older`."""
        losses = {}
        for rank in ranks:
            before, now = older.states.get(rank, _FIRST_PROC), self.states.get(rank, _FIRST_PROC)
            is_replaced = now.generation > before.generation
            # Messages to a mesh that is not placed wait in the backlog, and go to the latest proc.
            if (is_replaced and older.is_placed) or (
                now.is_dead and (is_replaced or not before.is_dead)
            ):
                losses[rank] = now.failure
        return losses


class Route:
    """The way from this proc to one proc mesh."""

    def __init__(self, mesh: int, ended: Failure | None = None) -> None:
        self.mesh = mesh
        self.view = MeshView(mesh, ended=ended)
        self.version = object()
        """Replaced after each change that makes a `Plan` stale."""
        self.is_followed = ended is not None
        """Whether the coordinator has been asked for the mesh's views."""
        self.backlog: collections.deque[Callable[[], object]] = collections.deque()
        """Sends that wait for the mesh's placement or for a link. Later sends queue behind them.

        One that returns False must wait for a newer view, and is called again.
        """
        self.stopped: Failure | None = None
        """Set once this proc has asked for the mesh to stop."""
        self.sent = 0
        """How many messages have been sent."""
        self.arrived = 0
        """How many of them are known to have arrived."""
        self.accounts: WeakTable[int, Account] = WeakTable()
        self.open_accounts: dict[int, Account] = {}
        """Keeps the accounts on which something is owed, whether or not a handle remains."""
        self.classes: dict[str, tuple[MeshView, frozenset[int]]] = {}
        """By its id, the ranks that have installed a class of the script, as of some view."""

    @property
    def ended(self) -> Failure | None:
        """Why the mesh has ended, if it has."""
        return self.view.ended

    def send_backlog(self) -> None:
        """Send what is in the backlog, if the mesh is placed or has ended. On the I/O loop."""
        while self.backlog and (self.view.is_placed or self.view.ended):
            if self.backlog[0]() is False:
                return
            self.backlog.popleft()  # Only now, or the sender's next message could overtake it.


class Plan(NamedTuple):
    """How to reach the ranks of a `Target`, for as long as its route stays at `version`."""

    version: object
    view: MeshView
    lost: dict[int, Failure]
    """The ranks that will never reply, each with the reason."""
    windows: list[Window]
    """One for each of the other ranks."""
    header: bytes
    """The encoded fields that address a frame."""
    links: list[Link] | None
    """Where to send the frame. None if the mesh is not placed, or a link must be made first."""


_NO_PLAN = Plan(None, MeshView(0), {}, [], b"", None)


class Target:
    """Some members of an actor mesh, or some procs if `actor_mesh` is zero. It caches its plan."""

    __slots__ = ("account", "actor_mesh", "plan", "ranks", "route", "shape", "whole")

    def __init__(
        self, route: Route, actor_mesh: int, shape: Shape, whole: Shape | None = None
    ) -> None:
        self.route = route
        self.actor_mesh = actor_mesh
        self.account = route.accounts.get(actor_mesh) or route.accounts.setdefault(
            actor_mesh, Account()
        )
        if actor_mesh and route.stopped:
            self.account.stopped = route.stopped
        self.shape = shape
        self.ranks = shape.ranks()
        self.whole = whole or shape
        """The whole actor mesh, within which errors count ranks."""
        self.plan = _NO_PLAN

    def has_class(self, class_id: str) -> bool:
        """Whether the present procs of these ranks are known to have a class of the script."""
        known = self.route.classes.get(class_id)
        return known is not None and known[0] is self.route.view and known[1].issuperset(self.ranks)

    def note_class(self, class_id: str, view: MeshView) -> None:
        """Record that the procs which these ranks had in `view` have installed a class."""
        if view is self.route.view:
            then, ranks = self.route.classes.get(class_id, (None, frozenset()))
            earlier = ranks if then is view else frozenset[int]()
            self.route.classes[class_id] = view, earlier.union(self.ranks)

    def lost_ranks(self, view: MeshView) -> dict[int, Failure]:
        """Return the ranks that will never reply, each with the reason. Dead procs come first."""
        if view.ended:
            return dict.fromkeys(self.ranks, view.ended)
        ended, states, lost = self.account.ended.copy(), view.states, []
        for rank in self.ranks if ended or states else ():
            if (state := states.get(rank)) and state.is_dead:
                lost.append((rank, state.failure))
            elif rank in ended:
                lost.append((rank, ended[rank]))
        return dict(sorted(lost, key=lambda pair: (not pair[1].of_procs, pair[1].id)))

    def lost_since(self, older: MeshView) -> dict[int, Failure]:
        """Return the ranks that will never reply to a message which was addressed by `older`."""
        view = self.route.view
        return self.lost_ranks(view) | view.losses_since(older, self.ranks)
