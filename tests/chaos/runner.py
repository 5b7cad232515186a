"""Takes one job through its faults to its end, and returns its history."""

import contextlib
import signal

import psutil

from chaos.census import Census
from chaos.history import History
from chaos.nemesis import Nemesis
from support import WAIT, eventually


def run_job(cluster, job, path, patience, deadline):
    """No fault begins after `deadline`. Any wait that outlasts `patience` is recorded as a hang."""
    path.touch()
    history, library = History(path), "torch" if job.torch else "numpy"
    script = cluster.start_controller("chaos.controller", path, patience, job.seed, library)
    with Census(history) as census:

        def reach(what, condition, within):
            eventually(lambda: condition() or script.process.poll() is not None, within)
            assert condition(), f"the controller ended before it {what}"

        try:
            reach("started", lambda: census.living(role="controller"), 2 * WAIT)
            Nemesis(cluster, census, history, patience).inflict(job.faults, deadline)
            script.enter()
            reach("settled", lambda: "settled" in census.kinds, WAIT + patience)
        except AssertionError as error:
            script.process.send_signal(signal.SIGUSR1)  # Its stacks go to its stderr.
            history.record("stuck", what=str(error))
            job = job._replace(ending="sigterm")  # It may not be reading its stdin.
        for each in (script, *cluster.agents):
            if "Traceback" in each.stderr:
                history.record("traceback", text=each.stderr[each.stderr.index("Traceback") :])
        _end(script, job.ending)
        with contextlib.suppress(AssertionError):
            eventually(lambda: not cluster.leftovers(), patience)
        history.record("left", ending=job.ending, things=cluster.leftovers())
    return history.read()[0]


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
