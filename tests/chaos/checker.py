"""Checks a job's history against each promise. Nothing here looks at anything but the events."""

import bisect
import collections
import itertools
import math
import re
from typing import NamedTuple

from chaos.flood import MESSAGE
from chaos.plan import CLEAN, COSTS_A_HOST, ENDINGS, KILLS, LEASE
from mesh_server.model.limits import CREDIT_WINDOW, MIB

VERDICT_SECONDS = 4 * LEASE
"""How long after a fault has passed a host may still be given up for it."""

MOST_GROWTH = {"memory": 48 * MIB, "threads": 8, "descriptors": 12}
"""Of one process, in one job. gRPC's buffers and threads, and links, come and go by less."""

_AFTERMATH = ("gone", "grew", "left", "stuck", "traceback")
_AFTERMATH += ("posted", "carried", "saved", "cleaned", "ending", "stalled", "dropped")
_ABOVE_COURIERS = ("workers", "controller")
_PLACE = re.compile(r"ranks? \d.* of (proc|actor) mesh '\w+' \(.*host \S.*\) \w")
_NO_PID = re.compile(r"host \S+ at [\d.:]+[;)]")


class Violation(NamedTuple):
    promise: str
    check: str
    text: str


class End(NamedTuple):
    """A stop or an ending of a mesh of couriers, which was `over` at that time."""

    how: str
    mesh: str
    ranks: int
    over: float
    within: tuple[str, ...] = ()
    """Other meshes by whose name a notice may refer to the couriers."""


class Facts:
    """A history, indexed. Once the job has settled, only what it leaves behind counts."""

    def __init__(self, events, patience):
        self.patience = patience
        self.end = next((e.time for e in events if e.kind == "settled"), events[-1].time)
        self.of = collections.defaultdict(list)
        for event in events:
            if event.time <= self.end or event.kind in _AFTERMATH:
                self.of[event.kind].append(event)
        self.gone = collections.defaultdict(lambda: math.inf)
        self.gone.update({event.process: event.time for event in self.of["gone"]})
        self.ended = {(event.pid, event.number): event for event in self.of["ended"]}
        self.kills = [fault for fault in self.of["fault"] if fault.name in KILLS]
        self.cuts = [fault for fault in self.of["fault"] if hasattr(fault, "hosts")]
        self.outages = [fault for fault in self.cuts if _may_cost_a_host(fault)]
        self.workers = {born.process: born for born in self.of["born"] if born.role == "worker"}
        self.runs = collections.defaultdict(list)
        """What a rank ran of a sender's, by both: pairs of a number and a life, life after life."""
        for ran in sorted(self.of["ran"], key=lambda ran: self.workers[ran.pid].life):
            self.runs[ran.sender, ran.rank].append((ran.number, self.workers[ran.pid].life))

    def ends(self):
        """Yield the stops and the ending, but for those in which a process may have been lost."""
        for stop in self.of["stopped"]:
            if not self.may_have_lost_a_host(stop):
                yield End(stop.how, stop.mesh, stop.ranks, stop.over)
        for ending, left in zip(self.of["ending"], self.of["left"], strict=False):
            if "sigkill" not in ending.how and not any(map(_may_cost_a_host, self.of["stalled"])):
                yield End(ending.how, ending.mesh, ending.ranks, left.time, _ABOVE_COURIERS)

    def may_have_lost_a_host(self, stop):
        """A host that was given up just before a stop began shows in its errors."""
        after = VERDICT_SECONDS if stop.errors else 0
        return any(
            cut.began < stop.over and stop.began < cut.time + after
            for cut in self.outages
            if set(cut.hosts) & set(stop.hosts)
        )

    def unfinished(self, end):
        """Count, by rank and method, the accepted parcels and the cleanups that an end left."""
        carried = {event.parcel for event in self.of["carried"] if event.time < end.over}
        cleaned = {e.rank for e in self.of["cleaned"] if e.mesh == end.mesh and e.time < end.over}
        posted = [e for e in self.of["posted"] if e.mesh == end.mesh and not e.error]
        left = [(event.rank, "carry") for event in posted if event.parcel not in carried]
        left += [(rank, "__cleanup__") for rank in range(end.ranks) if rank not in cleaned]
        return collections.Counter(left)

    def accepted(self):
        """Yield each message that gave no error, with each of its ranks."""
        for sent in self.of["sent"]:
            ended = self.ended.get((sent.pid, sent.number))
            if ended and not ended.error:
                yield from ((sent, rank) for rank in sent.ranks)


def at_most_once(facts):
    times = collections.Counter((e.sender, e.number, e.rank) for e in facts.of["ran"])
    for (sender, number, rank), count in times.items():
        if count > 1:
            yield f"rank {rank} ran message {number} of {sender} {count} times"


def in_order(facts):
    for (sender, rank), runs in facts.runs.items():
        for first, second in itertools.pairwise(dict(runs)):  # A repeat keeps its first place.
            if second < first:
                yield f"rank {rank} ran message {second} of {sender} after {first}"


def calls_with_a_value_ran(facts):
    ran = {(event.sender, event.number, event.rank) for event in facts.of["ran"]}
    for sent, rank in facts.accepted():
        if sent.what != "broadcast" and (sent.pid, sent.number, rank) not in ran:
            yield f"{sent.what} {sent.number} of {sent.pid} never ran on rank {rank}"


def only_a_death_loses_a_broadcast(facts):
    """A life that ran a later message has run the broadcast, unless that went to an older life.

    A sender's last messages may die with either end. Survivors have no last broadcast.
    """
    runs = collections.defaultdict(list, {key: sorted(each) for key, each in facts.runs.items()})
    learned = _lives_known(facts)
    for sent, rank in facts.accepted():
        ran = runs[sent.pid, rank]
        at = bisect.bisect_left(ran, (sent.number,))
        if sent.what == "broadcast" and at < len(ran) and ran[at][0] != sent.number:
            known = [life for time, life in learned[sent.pid, rank] if time < sent.time]
            if max([ran[at - 1][1] if at else 0, *known]) >= ran[at][1]:
                yield f"broadcast {sent.number} of {sent.pid} never ran on rank {rank}"


def _lives_known(facts):
    """By sender and rank: times from which it sent to no life before a certain one.

    It knows of the lives that began before it did, and of the deaths that its errors named.
    """
    learned = collections.defaultdict(set)
    for sender, worker in itertools.product(facts.workers.values(), repeat=2):
        if worker.time < sender.forked:
            learned[sender.process, worker.rank].add((sender.time, worker.life))
    for sent in facts.of["sent"]:
        if sent.ranks and (ended := facts.ended.get((sent.pid, sent.number))):
            for dead in filter(None, map(facts.workers.get, _pids(_root(ended.text)))):
                learned[sent.pid, dead.rank].add((ended.time, dead.life + 1))
    return learned


def only_a_fault_fails_a_transfer(facts):
    """An idle connection may be found broken long after, so a fault counts until one gets through.

    A timeout proves nothing on a busy machine. But a job settles only once every way works again.
    """
    for failed in facts.of["transfer"]:
        if failed.error and not failed.error.startswith("TimeoutError"):
            alike = [e for e in facts.of["transfer"] if e.hosts == failed.hosts and not e.error]
            worked = max((e.began for e in alike if e.time < failed.began), default=-math.inf)
            is_excused = any(
                cut.began < failed.time and worked < cut.time + _verdict_seconds(cut)
                for cut in facts.cuts
                if set(cut.hosts) & set(failed.hosts)
            )
            has_failed = any(e.pid == failed.pid and not e.handled for e in facts.of["failure"])
            if not (is_excused or has_failed):  # A buffer ends with its actor.
                yield f"no fault explains that {failed.hosts[1]} got {failed.error}"


def every_future_ends(facts):
    for sent in facts.of["sent"]:
        ended = facts.ended.get((sent.pid, sent.number))
        waited = (ended.time if ended else min(facts.gone[sent.pid], facts.end)) - sent.time
        if waited > facts.patience:
            yield f"{sent.what} {sent.number} of {sent.pid} had not ended after {waited:.0f} s"
    for stuck in facts.of["stuck"]:
        yield f"the job hung: {stuck.what}"


def errors_name_their_cause(facts):
    """No endpoint here raises, and no message has a deadline, so a death is the only cause."""
    messages = {(sent.pid, sent.number) for sent in facts.of["sent"] if sent.ranks}
    for key, ended in facts.ended.items():
        is_vague = key in messages and ended.error and not _PLACE.search(ended.text)
        if is_vague or ended.error == "ActorError":
            yield f"number {ended.number} of {ended.pid} gave {ended.error}: {ended.text}"
    for traceback in facts.of["traceback"]:
        yield f"an error reached no caller: {traceback.text}"


def messages_are_copies(facts):
    for copy in facts.of["copy"]:
        if copy.found != copy.expected:
            yield f"in {copy.pid}, {copy.what} differs from its original"


def nothing_outlives_its_owner(facts):
    for born in facts.of["born"]:
        if hasattr(born, "owner"):
            orphaned = max(facts.gone[born.owner], born.time)
            if min(facts.gone[born.process], facts.end) - orphaned > facts.patience:
                yield f"the {born.role} process {born.process} outlived its owner, {born.owner}"


def failures_climb(facts):
    """Some owner handles each kill, unless the victim's owner was ending it, or was struck too."""
    handled = {pid for e in facts.of["failure"] if e.handled for pid in _pids(e.report)}
    owners = {born.process: getattr(born, "owner", None) for born in facts.of["born"]}
    births = {born.process: born.time for born in facts.of["born"]}
    struck = {kill.process for kill in facts.kills}
    struck.update(pid for e in facts.of["failure"] if _lost_host(e) for pid in _pids(e.report))
    # A proc that began behind a partition is lost with its host, before its pid was ever heard.
    nameless = [e.time for e in facts.of["failure"] if _lost_host(e) and _NO_PID.search(e.report)]
    for kill in facts.kills:
        owner, born = owners[kill.process], births[kill.process]
        times = [*nameless, *(e.time for e in facts.of["dismissed"] if e.pid == owner)]
        is_excused = any(born < time < kill.time + VERDICT_SECONDS for time in times)
        is_due = facts.end - kill.time > VERDICT_SECONDS and not is_excused
        if is_due and kill.process not in handled and owner not in struck:
            yield f"no owner handled the death of {kill.process}"


def the_controller_takes_all_with_it(facts):
    for left in facts.of["left"]:
        for thing in left.things:
            yield f"after '{left.ending}' there is still: {thing}"


def only_the_dead_are_declared_dead(facts):
    """Each failure has its root in a kill, or in a fault of the very host that was lost."""
    killed = {kill.process for kill in facts.kills}
    outages = facts.outages
    for failure in facts.of["failure"]:
        root = _root(failure.report)
        if _lost_host(failure):
            recent = [f for f in outages if f.began < failure.time < f.time + VERDICT_SECONDS]
            is_earned = any(_host(root) in fault.hosts for fault in recent)
        else:
            is_earned = bool(_pids(root)) and killed.issuperset(_pids(root))
        if not is_earned:
            yield f"no fault explains: {failure.report}"
    for ended in facts.ended.values():  # Callers keep getting a failure until it is mended.
        root = _root(ended.text)
        if ended.error == "SupervisionError" and _PLACE.search(root):
            hosts = [host for fault in outages if fault.began < ended.time for host in fault.hosts]
            if killed.isdisjoint(_pids(root)) and _host(root) not in hosts:
                yield f"no fault explains a caller's error: {ended.text}"


def slow_actors_hold_bounded_memory(facts):
    for flood in facts.of["flood"]:
        if flood.accepted > CREDIT_WINDOW + MESSAGE or flood.grown > 3 * CREDIT_WINDOW:
            yield f"a blocked actor was sent {flood.accepted:,} bytes and grew by {flood.grown:,}"


def servers_stay_flat(facts):
    for grew in facts.of["grew"]:
        for what, more in excess(grew.amounts).items():
            yield f"the {what} of {grew.name} grew by {more:,}"


def excess(amounts):
    """Return those of a process's growths that are too large."""
    return {what: more for what, more in amounts.items() if more > MOST_GROWTH[what]}


def strangers_are_not_unpickled(facts):
    for event in facts.of["unpickled"]:
        yield f"{event.pid} opened a stranger's pickle"


def strangers_get_no_bulk_connection(facts):
    for event in facts.of["admitted"]:
        yield f"host {event.host} let a stranger in at its bulk port"


def accepted_work_ran_or_was_named(facts):
    """A notice covers every rank, method or number of calls, if it does not say which."""
    for end in facts.ends():
        notices = [each for each in facts.of["dropped"] if each.mesh in (end.mesh, *end.within)]
        for (rank, method), count in facts.unfinished(end).items():
            named = sum(
                notice.count or count
                for notice in notices
                if notice.rank in (rank, None) and notice.method in (method, None)
            )
            if named < count:
                yield f"{_left_undone(end, rank, method, count)}, and named {named}"


def a_clean_end_gives_up_nothing(facts):
    for end in facts.ends():
        if end.how in CLEAN:
            for (rank, method), count in facts.unfinished(end).items():
                yield _left_undone(end, rank, method, count)
            for posted in facts.of["posted"]:
                if posted.mesh == end.mesh and posted.error:
                    yield f"'{end.how}' refused a parcel that was passed on: {posted.error}"
    for stop in facts.of["stopped"]:
        if stop.errors and not facts.may_have_lost_a_host(stop):
            yield f"no fault explains that '{stop.how}' got: {stop.errors[0]}"


def a_signalled_job_can_save(facts):
    for end in facts.ends():
        if end.how == "handled sigterm to all":
            for rank in sorted(set(range(end.ranks)) - {e.rank for e in facts.of["saved"]}):
                yield f"rank {rank} did not save after a SIGTERM to every process"


def the_status_shows_the_ending(facts):
    if not (facts.of["stuck"] or any(map(_may_cost_a_host, facts.of["stalled"]))):
        for left in facts.of["left"]:
            if left.status != ENDINGS[left.ending]:
                yield f"after '{left.ending}' the script's status is {left.status}"


PROMISES = {
    "order": [at_most_once, in_order],
    "answers": [
        calls_with_a_value_ran,
        only_a_death_loses_a_broadcast,
        only_a_fault_fails_a_transfer,
        every_future_ends,
        errors_name_their_cause,
    ],
    "copies": [messages_are_copies],
    "ownership": [nothing_outlives_its_owner, failures_climb],
    "cleanup": [the_controller_takes_all_with_it],
    "patience": [only_the_dead_are_declared_dead],
    "backpressure": [slow_actors_hold_bounded_memory, servers_stay_flat],
    "pickles": [strangers_are_not_unpickled, strangers_get_no_bulk_connection],
    "endings": [
        accepted_work_ran_or_was_named,
        a_clean_end_gives_up_nothing,
        a_signalled_job_can_save,
        the_status_shows_the_ending,
    ],
}


def check(events, patience):
    """Return the violations. What should end is given `patience` seconds to."""
    facts = Facts(events, patience)
    return [
        Violation(promise, each.__name__, text)
        for promise, checks in PROMISES.items()
        for each in checks
        for text in each(facts)
    ]


def _left_undone(end, rank, method, count):
    return f"'{end.how}' left {count} of {method}() undone on rank {rank} of {end.mesh!r}"


def _pids(report):
    return [int(pid) for pid in re.findall(r"\bpid (\d+)", report)]


def _host(report):
    """The address of the host that failed. The one that could not reach it is named later."""
    return next(iter(re.findall(r"[\d.]{7,}:\d+", report)), None)


def _root(report):
    return report.partition("\n")[0]


def _lost_host(failure):
    return "because its host" in _root(failure.report)


def _may_cost_a_host(cut):
    """On a busy machine, a short fault may take much longer to lift than was planned."""
    return cut.name in COSTS_A_HOST or cut.time - cut.began > 0.75 * LEASE


def _verdict_seconds(cut):
    return VERDICT_SECONDS if _may_cost_a_host(cut) else 0
