"""Takes one job through its faults to its end, and returns its history."""

import contextlib
import signal

import psutil

from chaos.census import Census
from chaos.checker import excess
from chaos.history import History
from chaos.nemesis import Nemesis
from chaos.usage import least
from support import WAIT, eventually


def run_job(cluster, job, path, patience, deadline):
    """No fault begins after `deadline`. Any wait that outlasts `patience` is recorded as a hang."""
    path.touch()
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
            Nemesis(cluster, census, history, patience).inflict(job.faults, deadline)
            script.enter()
            reach("settled", WAIT + patience)
            _record_growth(history, before, _servers(cluster, script), path.parent, patience)
            script.enter()
            reach("busy", WAIT + patience)
        except (AssertionError, psutil.NoSuchProcess) as error:
            script.process.send_signal(signal.SIGUSR1)  # Its stacks go to its stderr.
            history.record("stuck", what=str(error))
            job = job._replace(ending="sigterm")  # It may not be reading its stdin.
        for each in (script, *cluster.every_agent):
            if "Traceback" in each.stderr:
                history.record("traceback", text=each.stderr[each.stderr.index("Traceback") :])
        _end(script, job.ending)
        with contextlib.suppress(AssertionError):
            eventually(lambda: not cluster.leftovers(), patience)
        history.record("left", ending=job.ending, things=cluster.leftovers())
    return history.read()[0]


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


def _end(script, ending):
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, BrokenPipeError):
        match ending:
            case "return" | "raise":
                script.enter(ending)
            case "ctrl-c":
                script.press_ctrl_c()
            case "sigterm":
                script.process.terminate()
            case "sigkill":
                script.process.kill()
            case "sigkill with the coordinator":
                for process in [*script.children(), script.process]:
                    process.kill()
