"""Takes one job through its faults to its end, and returns its history."""

import contextlib
import functools
import signal
import time

import psutil

from chaos.census import Census
from chaos.checker import excess
from chaos.history import History
from chaos.nemesis import Nemesis
from chaos.stderr import dropped
from chaos.usage import least
from support import WAIT, eventually

_STALL_SECONDS = 0.3


def run_job(cluster, job, path, patience, deadline):
    """No fault begins after `deadline`. Any wait that outlasts `patience` is recorded as a hang."""
    path.touch()
    cluster.replace_agents()
    history, library = History(path), "torch" if job.torch else "numpy"
    script = cluster.start_controller("chaos.controller", path, patience, job.seed, library)
    with Census(history) as census:

        def reach(state, within):
            eventually(lambda: state in census.kinds or script.process.poll() is not None, within)
            assert state in census.kinds, f"the controller ended before it was {state}"

        try:
            reach("ready", 2 * WAIT)
            before = least(_servers(cluster, script), path.parent)
            script.enter()
            Nemesis(cluster, script, census, history, patience).inflict(job.faults, deadline)
            script.enter()
            reach("settled", WAIT + patience)
            _record_growth(history, before, _servers(cluster, script), path.parent, patience)
            script.enter()
            reach("busy", WAIT + patience)
            _record_tracebacks(history, script, *cluster.every_agent)
            with _stalled(cluster, history) if job.ending == "return" else contextlib.nullcontext():
                script.enter(job.ending)
            reach("ending", patience)
        except (AssertionError, psutil.NoSuchProcess) as error:
            script.process.send_signal(signal.SIGUSR1)  # Its stacks go to its stderr.
            history.record("stuck", what=str(error))
            _record_tracebacks(history, script, *cluster.every_agent)
            job = job._replace(ending="sigterm")  # It may not be reading its stdin.
        _signal(cluster, script, job.ending)
        leftovers = functools.partial(cluster.leftovers, agents_stay="to all" not in job.ending)
        with contextlib.suppress(AssertionError):
            eventually(lambda: script.process.poll() is not None and not leftovers(), patience)
        for facts in dropped(script.stderr):
            history.record("dropped", **facts)
        history.record("left", ending=job.ending, status=script.process.poll(), things=leftovers())
    return history.read()[0]


def _record_tracebacks(history, *scripts):
    for each in scripts:
        if "Traceback" in each.stderr:
            history.record("traceback", text=each.stderr[each.stderr.index("Traceback") :])


@contextlib.contextmanager
def _stalled(cluster, history):
    """Keep all that is sent to the last host in transit, until a moment after the block."""
    began, machine = time.monotonic(), cluster.hosts[-1]
    machine.filter("ip saddr 192.0.2.0/24 drop")
    try:
        yield
        time.sleep(_STALL_SECONDS)
    finally:
        machine.filter()
        history.record("stalled", name="stall", began=began, hosts=cluster.addresses[-1:])


def _servers(cluster, script):
    """The processes that last as long as a job, each by a name that has its pid."""
    roles = {script.process.pid: "controller", script.children()[0].pid: "coordinator"}
    roles |= {agent.process.pid: "agent" for agent in cluster.agents}
    return {f"{role} {pid}": psutil.Process(pid) for pid, role in roles.items()}


def _record_growth(history, before, servers, directory, patience):
    """Pools and connections drain in their own time, so a process gets `patience` to shrink."""

    def growth(now):
        return {name: now[name].beyond(before[name]) for name in now}

    survivors = {name: servers[name] for name in servers if name in before}
    after = least(
        survivors, directory, patience, lambda now: not any(map(excess, growth(now).values()))
    )
    for name, amounts in growth(after).items():
        history.record("grew", name=name, amounts=amounts)


def _signal(cluster, script, ending):
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        match ending:
            case "sigterm to all" | "handled sigterm to all":
                cluster.signal_all(signal.SIGTERM)
            case "ctrl-c":
                script.press_ctrl_c()
            case "sigterm":
                script.process.terminate()
            case "sigkill":
                script.process.kill()
            case "sigkill with the coordinator":
                for process in [*script.children(), script.process]:
                    process.kill()
