"""`Directory`: what all the holders of a pool must agree on. No I/O happens here.

A holder is a proc that uses the pool. Each sends its requests straight to the replicas, and needs
the directory only to join, to change the pool, to place a new key and to get a replica's turn.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mesh_client.calls.actor_ref import ActorRef
from mesh_server.model.failures import name_ranks

MAX_SESSIONS = 65536
"""How many keys a pool remembers. It forgets the one that has gone unused for longest."""

REPORT_SECONDS = 0.01
"""The shortest time between two reports of a holder."""

Loads = Mapping[int, int]
"""By the id of each replica that has any, a number of unfinished requests."""


class Placement(NamedTuple):
    """Where a session is."""

    replica: int
    generation: int
    """Rises when a rank of the replica is replaced, which loses what the session had there."""


class Sessions(collections.OrderedDict[bytes, Placement]):
    """The placements of the keys that were used last."""

    def use(self, key: bytes, placement: Placement) -> None:
        """Record a key's placement, and that it has just been used."""
        self[key] = placement
        self.move_to_end(key)
        if len(self) > MAX_SESSIONS:
            self.popitem(last=False)


class Holder(Protocol):
    """What the directory tells a holder. The holder may call back before it returns."""

    def on_members(self, members: Mapping[int, ActorRef], change: int) -> None:
        """Take the replicas, by id. Unless `change` is zero, answer with `Directory.settled`."""

    def on_loads(self, others: Loads, report_seconds: float) -> None:
        """Take the other holders' requests, and learn how often at most to report its own."""

    def on_session(self, key: bytes, placement: Placement) -> None:
        """Learn where a session is."""

    def on_turn(self, replica: int, is_wanted: bool) -> None:
        """Take a replica's turn. If another holder wants it already, give it back after one use."""

    def on_turn_wanted(self, replica: int) -> None:
        """Give a replica's turn back."""

    def on_answer(self, ticket: int, refusal: str) -> None:
        """Learn that a request of its own is done or, if there is a `refusal`, was not valid."""


@dataclass
class _Change:
    asker: Holder
    ticket: int
    unsettled: set[Holder]


class Directory:
    """The members, sessions, turns and loads of one pool. It lives in the proc that made the pool.

    Args:
        call_later: Runs a function after some seconds, as one more call of this object.
    """

    def __init__(
        self,
        replicas: Sequence[ActorRef],
        call_later: Callable[[float, Callable[[], None]], object],
    ) -> None:
        self._call_later = call_later
        self._members = dict(enumerate(replicas))
        self._replica_ids = itertools.count(len(replicas))
        self._loads: dict[Holder, Loads] = {}
        self._will_share_loads = False
        self._sessions = Sessions()
        self._turns: dict[int, collections.deque[Holder]] = {}
        """For each replica, the holder that may send to it and then those that wait to."""
        self._changes: dict[int, _Change] = {}
        self._change_ids = itertools.count(1)

    def join(self, holder: Holder) -> None:
        """Tell a new holder of the pool as it is, and from now on of each change."""
        self._loads[holder] = {}
        holder.on_members(self._members, 0)
        self._share_loads()

    def leave(self, holder: Holder) -> None:
        """Forget a holder that has ended or left, so that nothing waits for it."""
        del self._loads[holder]
        for replica, queue in list(self._turns.items()):
            had_turn = bool(queue) and queue[0] is holder
            self._turns[replica] = collections.deque(each for each in queue if each is not holder)
            if had_turn:
                self._pass_turn(replica)
        for change in list(self._changes):
            self.settled(holder, change)
        self._share_loads_soon()

    def confirm(self, holder: Holder, ticket: int) -> None:
        """Answer at once, and so behind all that the holder has been told."""
        holder.on_answer(ticket, "")

    def add(self, holder: Holder, ticket: int, replicas: Sequence[ActorRef]) -> None:
        """Add replicas. The answer comes when every holder has seen them start, or fail."""
        present = set().union(*map(_actors_in, self._members.values()))
        if twice := next((each for each in replicas if present & _actors_in(each)), None):
            holder.on_answer(ticket, f"the pool already has {_describe(twice)}")
            return
        self._members |= {next(self._replica_ids): each for each in replicas}
        self._publish(holder, ticket)

    def remove(self, holder: Holder, ticket: int, actors: ActorRef) -> None:
        """Remove the replicas that `actors` make up. The answer comes when they are drained."""
        given = _actors_in(actors)
        leaving = {at: each for at, each in self._members.items() if _actors_in(each) <= given}
        if set().union(*map(_actors_in, leaving.values())) != given:
            refusal = f"cannot remove {_describe(actors)}: only whole replicas of the pool can go"
            holder.on_answer(ticket, refusal)
            return
        for replica in leaving:
            del self._members[replica]
        self._publish(holder, ticket)

    def settled(self, holder: Holder, change_id: int) -> None:
        """Learn that a change holds for one more holder."""
        change = self._changes[change_id]
        change.unsettled.discard(holder)
        if not change.unsettled:
            del self._changes[change_id]
            self._forget_unused_turns()
            change.asker.on_answer(change.ticket, "")

    def place(self, holder: Holder, key: bytes, lost: Placement | None, new: Placement) -> None:
        """Put a session at `new` if it has no place, or is at `lost`. Answer with its place."""
        present = self._sessions.get(key)
        placement = new if present is None or present == lost else present
        self._sessions.use(key, placement)
        holder.on_session(key, placement)

    def has_sessions_on(self, replicas: Collection[int]) -> bool:
        """Return whether any session is on one of these replicas."""
        return bool(replicas) and any(each.replica in replicas for each in self._sessions.values())

    def report(self, holder: Holder, loads: Loads, used: Mapping[bytes, Placement]) -> None:
        """Take a holder's unfinished requests, and the sessions that it has used lately."""
        for key, placement in used.items():
            self._sessions.use(key, present := self._sessions.get(key, placement))
            if present != placement:
                holder.on_session(key, present)
        if loads != self._loads[holder]:
            self._loads[holder] = loads
            self._share_loads_soon()

    def want_turn(self, holder: Holder, replica: int) -> None:
        """Give a holder a replica's turn, after those that have asked before it."""
        queue = self._turns.setdefault(replica, collections.deque())
        queue.append(holder)
        if len(queue) == 1:
            self._pass_turn(replica)
        elif len(queue) == 2:
            queue[0].on_turn_wanted(replica)

    def return_turn(self, holder: Holder, replica: int) -> None:
        """Take a turn back from a holder, if it has it. Its requests have all arrived."""
        if (queue := self._turns.get(replica)) and queue[0] is holder:
            queue.popleft()
            self._pass_turn(replica)

    def _forget_unused_turns(self) -> None:
        """A removed replica keeps its turn while it is drained, for the steps of its streams."""
        for replica in () if self._changes else self._turns.keys() - self._members.keys():
            if len(self._turns[replica]) <= 1:
                del self._turns[replica]

    def _pass_turn(self, replica: int) -> None:
        if queue := self._turns.get(replica):
            queue[0].on_turn(replica, len(queue) > 1)

    def _publish(self, asker: Holder, ticket: int) -> None:
        change = next(self._change_ids)
        self._changes[change] = _Change(asker, ticket, set(self._loads))
        for holder in list(self._loads):
            holder.on_members(self._members, change)

    @property
    def _report_seconds(self) -> float:
        """Longer with more holders, so that reports stay under 500 a second in all."""
        return max(REPORT_SECONDS, 0.002 * len(self._loads))

    def _share_loads_soon(self) -> None:
        def share() -> None:
            self._will_share_loads = False
            self._share_loads()

        if not self._will_share_loads:
            self._will_share_loads = True
            self._call_later(self._report_seconds, share)

    def _share_loads(self) -> None:
        total: collections.Counter[int] = collections.Counter()
        for loads in self._loads.values():
            total.update(loads)
        for holder, own in list(self._loads.items()):
            holder.on_loads(dict(total - collections.Counter(own)), self._report_seconds)


def _actors_in(actors: ActorRef) -> set[tuple[int, int]]:
    return {(actors.info.mesh, rank) for rank in actors.shape.ranks()}


def _describe(actors: ActorRef) -> str:
    ranks = map(actors.info.whole.ndslice.index, actors.shape.ranks())
    return f"{name_ranks(ranks)} of {actors.info.name!r}"
