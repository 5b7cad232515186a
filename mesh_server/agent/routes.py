"""What one sender knows of a proc mesh and of the actors on it. No I/O happens here."""

import weakref
from collections.abc import Callable

from mesh_api.v1.agent_pb2 import View
from mesh_api.v1.common_pb2 import Failure
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CREDIT_WINDOW
from mesh_server.model.shape import Shape
from mesh_server.transport.link import Link


class Account:
    """One sender's standing with the members of one actor mesh, by proc rank."""

    def __init__(self) -> None:
        self.owed: dict[int, int] = {}
        """Bytes that were sent to each member and are not yet known to have left its mailbox."""
        self.full: set[int] = set()
        self.ended: dict[int, Failure] = {}
        self.stopped: Failure | None = None
        """Set once this proc has asked for the mesh to stop."""

    def charge(self, ranks: list[int], cost: int) -> None:
        """Count a message against each of `ranks`."""
        owed = self.owed
        for rank in ranks:
            owed[rank] = total = owed.get(rank, 0) + cost
            if total >= CREDIT_WINDOW:
                self.full.add(rank)

    def repay(self, rank: int, credit: int) -> None:
        """Take back credit from a member. It may come before its message has been charged."""
        if rank not in self.ended:
            self.owed[rank] = self.owed.get(rank, 0) - credit
            if self.owed[rank] < CREDIT_WINDOW:
                self.full.discard(rank)

    def clear(self, rank: int) -> None:
        """Forget a member that has ended or been replaced."""
        self.owed.pop(rank, None)
        self.ended.pop(rank, None)
        self.full.discard(rank)


class Route:
    """The latest view of a proc mesh, with what this sender has learnt by itself."""

    def __init__(self, mesh: int) -> None:
        self.mesh = mesh
        self.name = ""
        self.version = 0
        """Rises with every change that makes a `Target`'s plan stale."""
        self.generation = 0
        self.size = 0
        self.hosts: list[int] = []
        self.born: dict[int, int] = {}
        self.dead: dict[int, Failure] = {}
        self.ended: Failure | None = None
        self.backlog: list[Callable[[], object]] = []
        """Sends that wait for the mesh to be placed."""
        self.sent = 0
        """How many messages have been sent."""
        self.arrived = 0
        """How many of them are known to have arrived."""
        self.accounts: weakref.WeakValueDictionary[int, Account] = weakref.WeakValueDictionary()
        self.open_accounts: dict[int, Account] = {}
        """Keeps the accounts on which something is owed, whether or not a handle remains."""

    def account(self, actor_mesh: int) -> Account:
        """Return the account for an actor mesh."""
        return self.accounts.setdefault(actor_mesh, Account())

    def proc(self, rank: int) -> ProcId:
        """Return the latest life of a rank."""
        return ProcId(self.mesh, rank, self.born.get(rank, 0))

    def host_of(self, rank: int) -> int:
        """Return the id of a rank's host. The mesh must be placed."""
        return self.hosts[rank * len(self.hosts) // self.size]

    def losses(self, view: View) -> dict[ProcId, Failure]:
        """Return the lives that were thought to be going on, and that `view` says are over."""
        return {
            self.proc(fate.rank): view.failures[fate.failure]
            for fate in view.statuses
            if fate.generation > self.born.get(fate.rank, 0)
            or (fate.dead and fate.rank not in self.dead)
            if fate.dead or self.hosts
        }

    def apply(self, view: View) -> None:
        """Take in a newer view."""
        for fate in view.statuses:
            if fate.generation > self.born.get(fate.rank, 0):
                self.born[fate.rank] = fate.generation
                self.dead.pop(fate.rank, None)
                self._clear(fate.rank)
            if fate.dead:
                self.lose(fate.rank, view.failures[fate.failure])
        self.generation, self.size, self.hosts = view.generation, view.size, list(view.hosts)
        self.name = view.name
        self.version += 1

    def lose(self, rank: int, failure: Failure) -> None:
        """Record that a rank's proc cannot be reached."""
        self.dead[rank] = failure
        self._clear(rank)
        self.version += 1

    def end_actor(self, actor_mesh: int, rank: int, failure: Failure) -> None:
        """Record that one actor will never answer."""
        account = self.account(actor_mesh)
        account.clear(rank)
        account.ended[rank] = failure
        if not account.owed:
            self.open_accounts.pop(actor_mesh, None)
        self.version += 1

    def _clear(self, rank: int) -> None:
        if self.hosts:  # Before that, what is owed is in the backlog, and goes to the latest life.
            for account in self.accounts.values():
                account.clear(rank)


class Target:
    """Some members of an actor mesh, with a plan for reaching them that lasts until news comes."""

    __slots__ = (
        "account",
        "actor_mesh",
        "doomed",
        "header",
        "links",
        "live",
        "ranks",
        "route",
        "shape",
        "version",
        "whole",
    )

    def __init__(
        self, route: Route, actor_mesh: int, shape: Shape, whole: Shape | None = None
    ) -> None:
        self.whole = whole or shape
        """The whole actor mesh, within which errors count ranks."""
        self.route = route
        self.actor_mesh = actor_mesh
        self.account = route.account(actor_mesh)
        self.shape = shape
        self.ranks = shape.ranks()
        self.version = -1
        self.doomed: dict[int, Failure] = {}
        self.live = self.ranks
        self.links: list[Link] = []
        self.header = b""

    def survey(self) -> dict[int, Failure]:
        """Return the ranks that are known never to answer, each with the reason, deaths first."""
        if self.route.ended:
            return dict.fromkeys(self.ranks, self.route.ended)
        lost = self.account.ended | self.route.dead
        doomed = [(rank, lost[rank]) for rank in self.ranks if rank in lost] if lost else []
        return dict(sorted(doomed, key=lambda pair: (not pair[1].of_procs, pair[1].id)))
