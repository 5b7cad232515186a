"""`Balancer`: one proc's copy of a pool, which picks the replica for each of its requests."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls.actor_ref import ActorRef
from mesh_client.calls.future import Future, Promise, raising
from mesh_client.calls.scope import ProcContext
from mesh_client.pool.directory import REPORT_SECONDS, Directory, Loads, Placement, Sessions
from mesh_client.pool.replica import UNKNOWN, Replica, Step, Turn
from mesh_server.agent.flush import flush
from mesh_server.model import failures
from mesh_server.transport import waiting
from mesh_server.transport.wakeup import Wakeup

_START_SECONDS = 0.25
"""How long a proc's first request waits to hear which replicas are running."""

_TURN_SECONDS = 0.5
"""How long a request waits for one replica's turn, before it tries another replica."""


class Reservation:
    """One request's share in a replica's work, from before it is sent until it is over."""

    __slots__ = ("_balancer", "is_wanted", "replica")

    def __init__(self, balancer: "Balancer", replica: Replica) -> None:
        self._balancer = balancer
        self.replica = replica
        self.is_wanted = True
        replica.requests.add(self)

    def end_turn(self) -> None:
        """Let the next request be sent to the replica, since this one has been or never will be."""
        if turn := self.replica.turn:
            self._balancer.end_turn(self, turn)

    def give_up(self) -> None:
        """Keep a removal from waiting for a request that is still work, as its caller does not."""
        self.is_wanted = False
        self._balancer.on_work_changed(self.replica)

    def release(self) -> None:
        """Stop counting the request. Any thread may call, any number of times."""
        self.replica.requests.discard(self)
        self._balancer.on_work_changed(self.replica)


class Balancer:
    """Picks replicas, and is the directory's `Holder` for its proc. Any thread may use it.

    A request without a key, for a replica of one rank, takes no lock. It is counted before it
    checks that its replica is a member, and a removal is marked before it looks at the count. So
    one of the two always sees the other. All else, the `on_` methods included, is under `lock`.

    Args:
        name: Names the pool in errors.
        founders: How many replicas the pool was made with.
    """

    directory: Directory

    def __init__(self, ctx: ProcContext, name: str, founders: int) -> None:
        self.ctx = ctx
        self.lock = threading.RLock()
        self._name = name
        self._founders = founders
        self._members: dict[int, Replica] = {}
        self._in_use: weakref.WeakValueDictionary[int, Replica] = weakref.WeakValueDictionary()
        """The members, and the replicas that still have requests or streams of this proc."""
        self._candidates: tuple[Replica, ...] = ()
        self._rotation = itertools.count(os.getpid())  # Holders break their ties differently.
        self._has_members = self._has_waited_for_start = False
        self._ending: Failure | None = None
        self._listeners: waiting.Listeners = []
        self._sessions = Sessions()
        self._placing: set[bytes] = set()
        self._used: dict[bytes, Placement] = {}
        """The sessions that have been used since the last report."""
        self._changes: dict[int, tuple[list[Replica], list[Replica]]] = {}
        """For each change that is not settled here, the replicas that came and those that went."""
        self._tickets: dict[int, Promise[None]] = {}
        self._ticket_ids = itertools.count()
        self._is_shared = False
        self._report_seconds = REPORT_SECONDS
        self._report = Wakeup(lambda run: self.call_later(self._report_seconds, run), self._tell)

    def reserve(self, key: bytes | None, deadline: float, avoid: Replica | None) -> Reservation:
        """Pick a replica, and block until a request may be sent to it.

        Args:
            deadline: By `time.monotonic`.
            avoid: Is picked for a request without a key only if there is no other.

        Raises:
            SupervisionError: No replica is left, or the pool's owner has ended.
            TimeoutError: The deadline has passed.
        """
        if not self._has_waited_for_start:
            self._wait_for_start(deadline)
        while True:
            replica = self._pick(avoid, deadline) if key is None else self._place(key, deadline)
            reservation = Reservation(self, replica)
            try:
                turn = replica.turn
                if (turn is None or self._get(turn, reservation, deadline)) and replica.is_member:
                    self.on_work_changed(replica)
                    return reservation
            except BaseException:
                reservation.end_turn()
                reservation.release()
                raise
            reservation.end_turn()
            reservation.release()
            avoid = replica

    def ask(self, request: Callable[..., None], *args: object) -> Future[None]:
        """Call a method of the directory that takes a ticket, and return a future of its answer."""
        with self.lock:
            answer: Promise[None] = Promise()
            if self._ending:
                answer.settle(raising(self.ctx.failures.error(self._ending)))
            else:
                self._tickets[ticket := next(self._ticket_ids)] = answer
                request(self, ticket, *args)
            return answer

    def members(self) -> list[ActorRef]:
        """Return the replicas, oldest first."""
        with self.lock:
            return [each.actors for each in self._members.values()]

    def live(self) -> set[int]:
        """Return the ids of the replicas that are running or on their way."""
        with self.lock:
            return {each.id for each in self._members.values() if each.is_live}

    def is_idle(self) -> bool:
        """Return whether this proc has no request, stream or change under way."""
        with self.lock:
            used = self._in_use.values()
            is_busy = any(each.requests or (each.turn and each.turn.is_in_use) for each in used)
            return not (is_busy or self._tickets or self._changes)

    def start_reporting(self) -> None:
        """Report this proc's requests now and as they change, since there are other holders."""
        with self.lock:
            self._is_shared = True
            self._tell()

    def call_later(self, seconds: float, action: Callable[[], None]) -> None:
        """Run `action` on the I/O loop, under the lock."""

        def run() -> None:
            with self.lock:
                if not self._ending:
                    action()

        loop = self.ctx.proc.loop
        loop.call_soon_threadsafe(loop.call_later, seconds, run)

    def refresh(self) -> None:
        """Catch up with the deaths, starts and stops that this proc has heard of."""
        with self.lock:
            if sum(each.refresh() for each in self._members.values()):
                self._on_replicas_changed()

    def end(self, ending: Failure) -> None:
        """Fail all that waits and all later requests, because the directory has gone."""
        with self.lock:
            self._ending, self._candidates = ending, ()
            for replica in [each for each in self._in_use.values() if each.turn]:
                self.on_turn(replica.id, is_wanted=False)  # Its open streams must not hang.
            while self._tickets:
                self._tickets.popitem()[1].settle(raising(self.ctx.failures.error(ending)))
            waiting.notify(self._listeners)

    def on_work_changed(self, replica: Replica) -> None:
        """Have a replica's new count of requests reported, and checked if it is being drained."""
        if self._is_shared:
            self._report.request()
        if not replica.is_member:
            self.call_later(0, self._settle_changes)

    def end_turn(self, reservation: Reservation, turn: Turn) -> None:
        """Take a request out of the queue for a replica's turn."""
        with self.lock:
            turn.leave(reservation)
            self._on_turn_changed(reservation.replica, turn)

    def post_in_turn(self, replica: Replica, frame: Frame) -> None:
        """Send a stream's frame to a replica of several ranks, now or when this proc may."""
        with self.lock:
            assert replica.turn
            if replica.turn.enter(Step(frame)):
                self.directory.want_turn(self, replica.id)
            if self._ending:
                replica.turn.on_granted(is_wanted=False)
            self._on_turn_changed(replica, replica.turn)

    def on_members(self, members: Mapping[int, ActorRef], change: int) -> None:
        """Take the replicas, by id."""
        came = [
            Replica(self.ctx, replica_id, actors, self.refresh)
            for replica_id, actors in members.items()
            if replica_id not in self._members
        ]
        went = [self._members.pop(each) for each in self._members.keys() - members.keys()]
        for replica in went:
            replica.is_member = False
        for replica in came:
            self._members[replica.id] = self._in_use[replica.id] = replica
            replica.refresh()
        if change:
            self._changes[change] = came, went
        self._has_members = True
        self._on_replicas_changed()

    def on_loads(self, others: Loads, report_seconds: float) -> None:
        """Take the other holders' requests."""
        for replica in self._members.values():
            replica.others_requests = others.get(replica.id, 0)
        self._report_seconds = report_seconds

    def on_session(self, key: bytes, placement: Placement) -> None:
        """Learn where a session is."""
        self._sessions.use(key, placement)
        self._placing.discard(key)
        waiting.notify(self._listeners)

    def on_turn(self, replica: int, is_wanted: bool) -> None:
        """Take a replica's turn."""
        self._change_turn(replica, lambda turn: turn.on_granted(is_wanted))

    def on_turn_wanted(self, replica: int) -> None:
        """Give a replica's turn back, once the requests that are being sent have arrived."""
        self._change_turn(replica, Turn.on_wanted)

    def on_answer(self, ticket: int, refusal: str) -> None:
        """Finish a future of `ask`."""
        self._tickets.pop(ticket).settle(raising(ValueError(refusal)) if refusal else lambda: None)
        waiting.notify(self._listeners)

    def _pick(self, avoid: Replica | None, deadline: float) -> Replica:
        """Return the replica with the least work. Ties are broken in rotation."""
        replicas = self._candidates or self._wait_for_candidates(deadline)
        first = next(self._rotation) % len(replicas)
        best, least = replicas[0], math.inf
        for replica in replicas[first:] + replicas[:first]:
            work = len(replica.requests) + replica.others_requests
            if work < least and replica is not avoid:
                if not work:
                    return replica
                best, least = replica, work
        return best

    def _place(self, key: bytes, deadline: float) -> Replica:
        """Return a session's replica. The directory decides, if it has none or has lost it."""
        while True:
            with self.lock:
                known = None if self._ending else self._sessions.get(key)
                replica = known and self._members.get(known.replica)
                if known and replica and replica.is_live and replica.generation <= known.generation:
                    self._sessions.move_to_end(key)
                    self._used[key] = known
                    self._report.request()
                    return replica
            replica = self._pick(None, deadline)
            with self.lock:
                self._placing.add(key)
                self.directory.place(self, key, known, Placement(replica.id, replica.generation))
            self._wait(lambda: key not in self._placing, deadline)

    def _get(self, turn: Turn, reservation: Reservation, deadline: float) -> bool:
        """Wait for a replica's turn. False if it is slow to come, or the replica has gone."""
        replica = reservation.replica
        with self.lock:
            if turn.enter(reservation):
                self.directory.want_turn(self, replica.id)
            if turn.is_for(reservation):
                return True
        self._wait(lambda: turn.is_for(reservation) or not replica.is_live, deadline, _TURN_SECONDS)
        with self.lock:
            return turn.is_for(reservation) and replica.is_live

    def _change_turn(self, replica_id: int, change: Callable[[Turn], None]) -> None:
        replica = self._in_use.get(replica_id)
        if replica and replica.turn:
            change(replica.turn)
            self._on_turn_changed(replica, replica.turn)
        else:
            self.directory.return_turn(self, replica_id)

    def _on_turn_changed(self, replica: Replica, turn: Turn) -> None:
        async def give_back() -> None:
            ranks = {replica.actors.info.proc_mesh: replica.actors.shape}
            await flush(self.ctx.router, ranks, None)
            with self.lock:
                self.directory.return_turn(self, replica.id)

        while step := turn.next_step():
            self.ctx.router.post(replica.target, step.frame)
            replica.target.route.sent += 1  # So that a flush waits for it.
        waiting.notify(self._listeners)
        if turn.give_up_if_due():
            proc = self.ctx.proc
            proc.loop.call_soon_threadsafe(lambda: proc.tasks.start(give_back()))

    def _on_replicas_changed(self) -> None:
        """Leave out those that are loading beside running ones. The founders all load at once."""
        known = [each for each in self._members.values() if each.generation != UNKNOWN]
        live = [each for each in known if each.is_live and not self._ending]
        running = [
            each
            for each in live
            if not each.is_starting or (each.id < self._founders and each.generation == 0)
        ]
        self._candidates = tuple(running or live)
        self._settle_changes()
        waiting.notify(self._listeners)

    def _settle_changes(self) -> None:
        for change, (came, went) in list(self._changes.items()):
            is_starting = any(each.is_live and each.is_starting for each in came)
            is_draining = any(sent.is_wanted for each in went for sent in each.requests.copy())
            if change in self._changes and not (is_starting or is_draining):
                del self._changes[change]
                self.directory.settled(self, change)

    def _tell(self) -> None:
        """Report to the directory."""
        used, self._used = self._used, {}
        loads = {each.id: len(each.requests) for each in self._members.values() if each.requests}
        self.directory.report(self, loads, used)

    def _knows_all(self) -> bool:
        members = self._members.values()
        return self._has_members and all(each.generation != UNKNOWN for each in members)

    def _wait_for_start(self, deadline: float) -> None:
        def have_started() -> bool:
            return not any(each.is_live and each.is_starting for each in self._members.values())

        self._wait(self._knows_all, deadline)
        self._wait(have_started, math.inf, min(_START_SECONDS, (deadline - time.monotonic()) / 2))
        self._has_waited_for_start = True

    def _wait_for_candidates(self, deadline: float) -> tuple[Replica, ...]:
        """Raise that no replica is left, unless the news of one is on its way."""
        confirmed = self.ask(self.directory.confirm)
        self._wait(lambda: confirmed.done() and self._knows_all(), deadline)
        with self.lock:
            if self._candidates:
                return self._candidates
            endings = [each.failure for each in self._members.values() if each.failure]
        removed = failures.stopped(self._name, "every replica has been removed from the pool")
        raise self.ctx.failures.error(max(endings, key=lambda each: each.id, default=removed))

    def _wait(self, is_done: Callable[[], Any], deadline: float, most: float = math.inf) -> None:
        """Block until `is_done()`, which runs under the lock, or for `most` seconds."""

        def is_over() -> bool:
            with self.lock:
                return bool(self._ending or is_done())

        left = deadline - time.monotonic()
        seconds = min(left, most)
        if (
            not (is_over() or waiting.block_until(is_over, self._listeners, seconds))
            and left < most
        ):
            raise TimeoutError(f"the pool of {self._name!r} found no replica before the deadline")
        if self._ending:
            raise self.ctx.failures.error(self._ending)
