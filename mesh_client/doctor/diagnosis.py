"""Runs the rules."""

from mesh_client.doctor import failures, growth, hangs, hosts, stalls, stragglers
from mesh_client.doctor.case import Case, Finding
from mesh_server.history.reader import History

_CAUSES = (
    failures.first_failures,
    hosts.silent_hosts,
    stalls.paused_actors,
    hangs.hangs,
    stalls.frozen_procs,
    failures.script_error,
)
"""What ends or stops a job."""

_CONSEQUENCES = (failures.unexplained_failures, failures.unexplained_ending, hosts.lost_hosts)
"""What a cause would explain, and so is reported only if there is none."""

_WARNINGS = (growth.growing_memory, growth.growing_mailboxes, stragglers.stragglers, hosts.crowding)
"""What slows a job, or will end it later."""


def diagnose(history: History) -> list[Finding]:
    """Return what is wrong with a running or an ended job, most serious first.

    Raises:
        HistoryError: The history cannot be read.
    """
    return examine(Case.of(history))


def examine(case: Case) -> list[Finding]:
    """Do as `diagnose`, with records that have been read already."""
    found = [finding for rule in _CAUSES for finding in rule(case)]
    for rule in _CONSEQUENCES:
        found = found or list(rule(case))
    return found + [finding for rule in _WARNINGS for finding in rule(case)]
