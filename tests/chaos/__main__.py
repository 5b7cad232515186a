"""`python -m chaos`: runs jobs under seeded faults, and exits with 1 if a promise was broken."""

import argparse
import collections
import contextlib
import itertools
import random
import time

from chaos import command, plan
from chaos.checker import check
from chaos.cluster import Cluster
from chaos.runner import run_job
from chaos.training import checker as training_checker
from chaos.training import runner as training_runner

_MOST_SHOWN = 5


def _arguments():
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(1 << 16), help="default: a random one")
    add("--faults", type=int, default=200, help="how many to inflict")
    add("--seconds", type=float, default=1800, help="begin no fault after this long")
    add("--patience", type=float, default=30, help="the seconds after which a wait is a hang")
    add("--only", nargs="+", choices=plan.NAMES, default=plan.NAMES, help="the kinds of fault")
    endings = tuple(plan.ENDINGS)
    add("--endings", nargs="+", choices=endings, default=endings, help="the ways to end a job")
    add("--per-job", type=int, default=plan.FAULTS_PER_JOB, help="the faults before each ending")
    add("--host-faults", type=int, help="in the training job; default: a 25th of --faults")
    options = command.parse(parser)
    if options.host_faults is None:
        options.host_faults = options.faults // 25
    return options


def _run(options, directory):
    """Return the first few violations of each check, in the first job that has any."""
    print(f"seed {options.seed}", flush=True)
    began, totals, violations = time.monotonic(), collections.Counter(), []
    deadline = began + options.seconds
    jobs = plan.jobs(options.seed, options.faults, options.only, options.endings, options.per_job)
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, directory, ["gauge", *options.plant])
        for number, job in enumerate(jobs):
            path = directory / f"{number}.jsonl"
            events = run_job(cluster, job, path, options.patience, deadline)
            totals.update(each.name if each.kind == "fault" else each.kind for each in events)
            violations = check(events, options.patience)
            print(f"job {number}, ended by {job.ending}: {len(violations)} violations", flush=True)
            if violations or time.monotonic() > deadline:
                break
        if jobs:
            _summarize(totals, time.monotonic() - began)
        if options.host_faults and not violations:
            return _train(cluster, options, directory / "training.jsonl")
    groups = itertools.groupby(violations, lambda violation: violation.check)
    shown = [each for _, alike in groups for each in itertools.islice(alike, _MOST_SHOWN)]
    return [f"seed {options.seed}, {promise}: {text}" for promise, _, text in shown]


def _train(cluster, options, path):
    """Return the first few violations in the training job, which has `--seconds` of its own."""
    began = time.monotonic()
    events = training_runner.run_job(
        cluster, options.seed, options.host_faults, path, options.patience, began + options.seconds
    )
    violations = list(training_checker.check(events))
    totals = collections.Counter(
        each.name if each.kind == "fault" else each.kind for each in events
    )
    faults = ", ".join(f"{totals[name]} {name}" for name in training_runner.NAMES if totals[name])
    print(f"training job, in {time.monotonic() - began:.0f} s: {len(violations)} violations")
    print(f"host faults: {faults}")
    print("events:", ", ".join(f"{totals[k]} {k}" for k in ("stepped", "restored", "pulled")))
    return [f"seed {options.seed}, {text}" for text in violations[:_MOST_SHOWN]]


def _summarize(totals, seconds):
    faults = ", ".join(f"{totals[name]} {name}" for name in plan.NAMES)
    print(f"{sum(totals[name] for name in plan.NAMES)} faults in {seconds:.0f} s: {faults}")
    kinds = ("sent", "ran", "copy", "transfer", "born", "failure", "flood", "intruded", "grew")
    kinds += ("posted", "carried", "dropped", "tcp transfer", "grpc transfer")
    print("events:", ", ".join(f"{totals[kind]} {kind}" for kind in kinds))


if __name__ == "__main__":
    command.run(_run, _arguments())
