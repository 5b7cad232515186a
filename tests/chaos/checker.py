"""Checks a job's history against each promise. Nothing here looks at anything but the events."""

import collections
import itertools
import math
import re
from typing import NamedTuple

from chaos.flood import MESSAGE
from chaos.plan import COSTS_A_HOST, KILLS, LEASE
from mesh_server.model.limits import CREDIT_WINDOW

VERDICT_SECONDS = 4 * LEASE
"""How long after a fault has passed a host may still be given up for it."""

_PLACE = re.compile(r"ranks? \d.* of (proc|actor) mesh '\w+' \(.*host \S.*\) \w")
_NO_PID = re.compile(r"host \S+ at [\d.:]+[;)]")


class Violation(NamedTuple):
    promise: str
    text: str


class Facts:
    """A history, indexed. Once the job has settled, only what it leaves behind counts."""

    def __init__(self, events, patience):
        self.patience = patience
        self.end = next((e.time for e in events if e.kind == "settled"), events[-1].time)
        self.of = collections.defaultdict(list)
        for event in events:
            if event.time <= self.end or event.kind in ("gone", "left", "stuck", "traceback"):
                self.of[event.kind].append(event)
        self.gone = collections.defaultdict(lambda: math.inf)
        self.gone.update({event.process: event.time for event in self.of["gone"]})
        self.ended = {(event.pid, event.number): event for event in self.of["ended"]}
        self.kills = [fault for fault in self.of["fault"] if fault.name in KILLS]
        self.runs = collections.defaultdict(list)
        """The numbers that each life of a rank ran, by sender, receiver and rank."""
        for event in self.of["ran"]:
            self.runs[event.sender, event.pid, event.rank].append(event.number)


def in_order_and_once(facts):
    times = collections.Counter((e.sender, e.number, e.rank) for e in facts.of["ran"])
    for (sender, number, rank), count in times.items():
        if count > 1:
            yield f"rank {rank} ran message {number} of {sender} {count} times"
    for (sender, _, rank), numbers in facts.runs.items():
        for first, second in itertools.pairwise(numbers):
            if second < first:
                yield f"rank {rank} ran message {second} of {sender} after {first}"


def nothing_lost_in_silence(facts):
    """A call that gave a value has run. So has a broadcast, unless a life began or ended there."""
    ran = {(event.sender, event.number, event.rank) for event in facts.of["ran"]}
    spans = collections.defaultdict(list)
    first = {e.rank: e.process for e in reversed(facts.of["born"]) if e.role == "worker"}
    for (sender, receiver, rank), numbers in facts.runs.items():
        start = 0 if receiver == first.get(rank) else min(numbers)
        spans[sender, rank].append(range(start, max(numbers)))
    for sent in facts.of["sent"]:
        ended = facts.ended.get((sent.pid, sent.number))
        for rank in sent.ranks if ended and not ended.error else ():
            is_due = sent.what != "broadcast" or any(
                sent.number in s for s in spans[sent.pid, rank]
            )
            if is_due and (sent.pid, sent.number, rank) not in ran:
                yield f"{sent.what} {sent.number} of {sent.pid} never ran on rank {rank}"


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
    """Each failure has its root in a kill, or in a silence that outlasted the lease."""
    killed = {kill.process for kill in facts.kills}
    outages = [fault for fault in facts.of["fault"] if fault.name in COSTS_A_HOST]
    for failure in facts.of["failure"]:
        root = failure.report.splitlines()[0]
        if _lost_host(failure):
            recent = [f for f in outages if f.began < failure.time < f.time + VERDICT_SECONDS]
            is_earned = any(host in root for fault in recent for host in fault.hosts)
        else:
            is_earned = bool(_pids(root)) and killed.issuperset(_pids(root))
        if not is_earned:
            yield f"no fault explains: {failure.report}"
    for ended in facts.ended.values():  # Callers keep getting a failure until it is mended.
        root = ended.text.partition("\n")[0]
        if ended.error == "SupervisionError" and _PLACE.search(root):
            hosts = [host for fault in outages if fault.began < ended.time for host in fault.hosts]
            if killed.isdisjoint(_pids(root)) and not any(host in root for host in hosts):
                yield f"no fault explains a caller's error: {ended.text}"


def slow_actors_hold_bounded_memory(facts):
    for flood in facts.of["flood"]:
        if flood.accepted > CREDIT_WINDOW + MESSAGE or flood.grown > 3 * CREDIT_WINDOW:
            yield f"a blocked actor was sent {flood.accepted:,} bytes and grew by {flood.grown:,}"


def strangers_are_not_unpickled(facts):
    for event in facts.of["unpickled"]:
        yield f"{event.pid} opened a stranger's pickle"


PROMISES = {
    "order": [in_order_and_once],
    "answers": [nothing_lost_in_silence, every_future_ends, errors_name_their_cause],
    "copies": [messages_are_copies],
    "ownership": [nothing_outlives_its_owner, failures_climb],
    "cleanup": [the_controller_takes_all_with_it],
    "patience": [only_the_dead_are_declared_dead],
    "backpressure": [slow_actors_hold_bounded_memory],
    "pickles": [strangers_are_not_unpickled],
}


def check(events, patience):
    """Return the violations. What should end is given `patience` seconds to."""
    facts = Facts(events, patience)
    return [
        Violation(promise, text)
        for promise, checks in PROMISES.items()
        for each in checks
        for text in each(facts)
    ]


def _pids(report):
    return [int(pid) for pid in re.findall(r"\bpid (\d+)", report)]


def _lost_host(failure):
    return "because its host" in failure.report.splitlines()[0]
