"""Rules about hosts: one that does not answer, and one with too few cores for its procs."""

import collections
import itertools
import statistics
from collections.abc import Iterator, Sequence

from mesh_api.v1.history_pb2 import ProcSample, RecordedHost
from mesh_api.v1.inspection_pb2 import CONDITION_FAILED, CONDITION_RUNNING
from mesh_client.doctor.case import Case, Finding
from mesh_client.doctor.words import period
from mesh_server.model.ids import LOCAL_HOST

SILENT_SECONDS = 10.0
_SILENT_SAMPLES = 3  # One would do after a pause of the coordinator itself.
_CROWDED_SAMPLES = 5
_RECENT_SAMPLES = 60
_SPARE_THREADS = 4
_HELPER_THREADS = (
    3  # Such as a progress bar's or an exporter's, which may wait for a core at any time.
)
_CHECK_HOST = "Check the machine, its host agent and the network between it and the script."


def silent_hosts(case: Case) -> Iterator[Finding]:
    """Name the hosts that are in the job, and have not answered up to its last sample."""
    last = [{h.id: h.silent_seconds for h in s.hosts} for s in case.samples[-_SILENT_SAMPLES:]]
    for host in case.hosts if len(last) == _SILENT_SAMPLES else ():
        seconds = [silences.get(host.id, 0) for silences in last]
        is_present = host.state == CONDITION_RUNNING and host.id != LOCAL_HOST
        if is_present and all(seconds) and seconds[-1] >= SILENT_SECONDS:
            procs = [proc for proc in case.samples[-1].procs if proc.host == host.id]
            yield Finding(
                "silent_host",
                f"host {host.name} is silent: it has not answered for {period(seconds[-1])}",
                tuple(f"It runs {who}." for who in _name_procs(case, procs)),
                f"{_CHECK_HOST} Its procs fail when its lease runs out.",
                time=case.samples[-1].time,
            )


def lost_hosts(case: Case) -> Iterator[Finding]:
    """Name the first host that was lost without a proc on it, or never joined."""
    for host in [each for each in case.hosts if each.state == CONDITION_FAILED][:1]:
        summary = f"host {host.name} {host.detail}"
        yield Finding("silent_host", summary, (), _CHECK_HOST, time=case.job.updated)


def crowding(case: Case) -> Iterator[Finding]:
    """Name the hosts on which the job's own threads want over twice the cores that there are.

    Only threads that compute in a call count, so other programs cannot bring this about.
    """
    busy: dict[int, dict[float, list[ProcSample]]] = collections.defaultdict(dict)
    for seen in itertools.chain.from_iterable(case.sightings.values()):
        if (seen.proc.runnable_threads or seen.proc.compute_threads) and not seen.is_warming_up:
            busy[seen.proc.host].setdefault(seen.sample.time, []).append(seen.proc)
    crowded = []
    for host in case.hosts:
        recent = sorted(busy[host.id].items())[-_RECENT_SAMPLES:]
        limit = max(2 * host.cores, host.cores + _SPARE_THREADS - 1)
        over = [each for each in recent if host.cores and _demand(each[1]) > limit]
        if len(over) >= max(_CROWDED_SAMPLES, len(recent) / 2):
            crowded.append((host, over))
    for host, over in crowded[:1]:
        yield _crowded(case, host, over, len(crowded) - 1)


def _demand(procs: Sequence[ProcSample]) -> int:
    """Return how many threads wanted a core to compute on."""
    return sum(
        min(p.runnable_threads, max(1, p.compute_threads, p.runnable_threads - _HELPER_THREADS))
        for p in procs
    )


def _crowded(
    case: Case, host: RecordedHost, over: Sequence[tuple[float, list[ProcSample]]], others: int
) -> Finding:
    demand, procs = statistics.median_low(_demand(each) for _, each in over), over[-1][1]
    procs = [proc for proc in procs if proc.runnable_threads]
    evidence = [
        f"That was so in {len(over)} samples, from {' and '.join(_name_procs(case, procs))}."
    ]
    if others:
        evidence.append(f"{others} more of the job's hosts are like it.")
    if len(procs) > host.cores:
        advice = f"Run no more than {host.cores} busy procs there, with one thread each."
    else:
        share = host.cores // len(procs)
        advice = f"Have each proc compute in fewer threads, as with OMP_NUM_THREADS={share}."
    cores = f"{host.cores} core{'s' * (host.cores > 1)}"
    summary = f"host {host.name} is oversubscribed: {demand} threads want its {cores}"
    return Finding("oversubscribed", summary, tuple(evidence), advice, time=over[-1][0])


def _name_procs(case: Case, procs: Sequence[ProcSample]) -> list[str]:
    ranks = collections.defaultdict(list)
    for proc in procs:
        ranks[proc.id.mesh].append(proc.id.rank)
    return [case.who(mesh, own) for mesh, own in ranks.items()][:4]
