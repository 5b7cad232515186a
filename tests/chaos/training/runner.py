"""Takes the training job through its faults, and returns its history."""

import contextlib
import itertools
import random
import signal
import time

import psutil

from chaos.history import History
from chaos.training.checker import LEASE, RANKS
from support import WAIT, eventually

NAMES = (
    "kill host and its replacement",
    "kill host",
    "kill host and then a rank",
    "kill spare and host",
    "freeze host",
)
"""In the order in which they first come."""


class _Nemesis:
    """No fault takes both copies of a version: each spares one of the hosts that it began with."""

    def __init__(self, history, script, chance, patience):
        self._history, self._script = history, script
        self._chance, self._patience = chance, patience
        self._events, self._offset = [], 0

    def strike(self, name):
        rank = self._chance.randrange(RANKS)
        victim = self._last("born", rank=rank)
        time.sleep(self._chance.uniform(0, 0.1))
        if name == "kill spare and host":
            used = {self._last("born", rank=each).agent for each in range(RANKS)}
            agents = {each.pid for each in self._script.children() if _is_agent(each)}
            for spare in sorted(agents - used)[:1]:
                _signal_host(spare, signal.SIGKILL)
        if name == "freeze host":  # It wakes up after it has been replaced, and must do no harm.
            frozen = _signal_host(victim.agent, signal.SIGSTOP)
        else:
            _signal_host(victim.agent, signal.SIGKILL)
        heir = self._wait(
            f"rank {rank} was not moved after {name!r}",
            lambda: (new := self._last("born", rank=rank)).agent != victim.agent and new,
            LEASE,
        )
        other = self._chance.randrange(RANKS)
        second = self._wait(
            f"rank {other} was not replaced after {name!r}",
            lambda: (new := self._last("born", rank=other)).life >= heir.life and new,
        )
        time.sleep(self._chance.uniform(0, 0.3))
        if name == "freeze host":
            _signal_all(frozen, signal.SIGCONT)
        elif name == "kill host and its replacement":
            _signal_host(heir.agent, signal.SIGKILL)
        elif name == "kill host and then a rank":
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(second.process).kill()
        self._history.record("fault", name=name)

    def await_safe_step(self, after):
        """Wait until a step that began after now has all its copies."""
        now, start = time.monotonic(), len(self._read())

        def later(kind):
            return [e for e in self._read()[start:] if e.kind == kind and e.time > now]

        step = self._wait(f"no step came after {after}", lambda: later("stepped")[1:])[0].steps[0]
        self._wait(
            f"step {step} did not get its copies after {after}",
            lambda: any(each.version >= step for each in later("safe")),
        )

    def _wait(self, what, condition, more=0):
        try:
            return eventually(condition, self._patience + more)
        except AssertionError:
            raise AssertionError(f"{what}, in {self._patience + more:g} s") from None

    def _read(self):
        events, self._offset = self._history.read(self._offset)
        self._events += events
        return self._events

    def _last(self, kind, **facts):
        wanted = {"kind": kind, **facts}.items()
        return next(each for each in reversed(self._read()) if wanted <= vars(each).items())


def _is_agent(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "--until-eof" in process.cmdline()


def _signal_host(agent, number):
    """Signal a host agent and its procs. The templates are left, to remove a dead one's sockets."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(agent)
        procs = set(process.children(recursive=True)) - set(process.children())
        return _signal_all([process, *procs], number)


def _signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return processes


def run_job(cluster, seed, faults, path, patience, deadline):
    """No fault begins after `deadline`. A wait gets `WAIT` beyond `patience`, for imports."""
    path.touch()
    cluster.replace_agents()
    history, chance = History(path), random.Random(seed)
    script = cluster.start_controller("chaos.training.controller", path)
    nemesis = _Nemesis(history, script, chance, patience + WAIT)
    names = itertools.chain(NAMES, iter(lambda: chance.choice(NAMES), None))
    try:
        nemesis.await_safe_step("the start")
        for name in itertools.islice(names, faults):
            if time.monotonic() < deadline:
                nemesis.strike(name)
                nemesis.await_safe_step(repr(name))
        script.enter()
    except AssertionError as error:
        script.process.send_signal(signal.SIGUSR1)  # Its stacks go to its stderr.
        history.record("stuck", what=str(error))
        script.process.terminate()
    with contextlib.suppress(AssertionError):
        eventually(lambda: script.process.poll() is not None, patience)
        eventually(lambda: not cluster.leftovers(agents_stay=True), patience)
    history.record("left", status=script.process.poll(), things=cluster.leftovers(agents_stay=True))
    return history.read()[0]
