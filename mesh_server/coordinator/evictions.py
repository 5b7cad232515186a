"""Decides which hosts to evict when links between them fall silent. No I/O happens here."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence

from mesh_server.model.clock import Clock, Timer
from mesh_server.model.ids import LOCAL_HOST

_WITNESSES = 8
_MOST_SEARCHED = 16  # Hosts. The search for a smallest cover takes exponential time.

Link = tuple[int, int]
"""Two host ids: the one that hears nothing, and the one that it does not hear."""
_Graph = Mapping[int, set[int]]


class Evictions:
    """Evicts the fewest hosts that explain the silent links, and never the controller's.

    A silent link does not show which end is at fault, and a host that is cut off from all others
    may have had only that link. So each end first exchanges probes with some other hosts. A failed
    probe is only evidence: a host is evicted only for a link that is still silent at the verdict.

    Args:
        witnesses: Returns the hosts that can dial and be dialled.
        probe: Has one host dial another. A failure must be passed to `on_probe_failed`.
        evict: Takes a host, the other end of one of its silent links, and that link's trouble.
    """

    def __init__(
        self,
        clock: Clock,
        witnesses: Callable[[], Sequence[int]],
        probe: Callable[[int, int], object],
        evict: Callable[[int, int, str], object],
    ) -> None:
        self._clock = clock
        self._witnesses = witnesses
        self._probe = probe
        self._evict = evict
        self._silent: dict[Link, str] = {}
        self._failed_probes: set[Link] = set()
        self._suspects: set[int] = set()
        self._verdict: Timer | None = None

    def on_silent(self, link: Link, reason: str, wait: float) -> None:
        """Note a link that has been silent for its lease. The probes get `wait` seconds."""
        self._silent[link] = reason
        for suspect in sorted(set(link) - self._suspects - {LOCAL_HOST}):
            self._suspects.add(suspect)
            # Each suspect begins with the hosts after it, which spreads the load.
            others = sorted(set(self._witnesses()) - {suspect}, key=lambda h: (h < suspect, h))
            for witness in others[:_WITNESSES]:
                self._probe(suspect, witness)
                self._probe(witness, suspect)
            if self._verdict:
                self._verdict.cancel()
            self._verdict = self._clock.call_later(wait, self._decide)

    def on_heard(self, link: Link) -> None:
        """Note that a silent link works again."""
        self._silent.pop(link, None)

    def on_probe_failed(self, link: Link) -> None:
        """Note that one host could not dial another."""
        if self._verdict:
            self._failed_probes.add(link)

    def on_lost(self, host: int) -> None:
        """Forget the links of a host that has left the job, which explains them."""
        self._silent = {link: why for link, why in self._silent.items() if host not in link}
        self._failed_probes = {link for link in self._failed_probes if host not in link}

    def _decide(self) -> None:
        silent, present = self._silent, {LOCAL_HOST, *self._witnesses()}
        evidence = [*silent, *filter(present.issuperset, self._failed_probes)]
        self._silent, self._failed_probes, self._suspects, self._verdict = {}, set(), set(), None
        peers, evicted = _graph(silent), _fewest_hosts(evidence)
        for host in sorted(evicted, key=lambda host: sum(host in link for link in evidence)):
            if peers.get(host, set()) <= evicted:  # The others account for all its silent links.
                evicted.remove(host)
        for host in sorted(evicted):
            other = min(peers[host] - evicted)
            self._evict(host, other, silent.get((other, host)) or silent[host, other])


def _fewest_hosts(links: Sequence[Link]) -> set[int]:
    """Return hosts that between them have an end of each link. A tie costs the one least heard."""
    graph, unheard = _graph(links), collections.Counter(host for _, host in links)
    graph = {host: graph[host] for host in sorted(graph, key=lambda host: -unheard[host])}
    chosen = set(graph.get(LOCAL_HOST, ()))
    graph = _without(graph, chosen)
    while len(graph) > _MOST_SEARCHED:
        chosen.add(worst := max(graph, key=lambda host: len(graph[host])))
        for peer in graph.pop(worst):
            graph[peer].remove(worst)
            if not graph[peer]:
                del graph[peer]
    return chosen | _smallest_cover(graph)


def _smallest_cover(graph: _Graph) -> set[int]:
    """Return a minimum vertex cover: it has either a given host, or all of that host's peers."""
    if not graph:
        return set()
    worst = max(graph, key=lambda host: len(graph[host]))
    covers = (part | _smallest_cover(_without(graph, part)) for part in ({worst}, graph[worst]))
    return min(covers, key=len)


def _graph(links: Iterable[Link]) -> dict[int, set[int]]:
    graph: dict[int, set[int]] = {}
    for one, other in links:
        graph.setdefault(one, set()).add(other)
        graph.setdefault(other, set()).add(one)
    return graph


def _without(graph: _Graph, hosts: set[int]) -> dict[int, set[int]]:
    rest = {host: peers - hosts for host, peers in graph.items() if host not in hosts}
    return {host: peers for host, peers in rest.items() if peers}
