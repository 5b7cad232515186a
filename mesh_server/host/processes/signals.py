"""The signals with which a scheduler ends a job, and how long the job's processes outlast them.

Slurm signals every process of a job, and Kubernetes each container's first. Both send SIGKILL
about 30 s later.
"""

import signal

ENDING = (signal.SIGTERM, signal.SIGHUP)
"""These end a process, after its cleanup."""

WARNING = (signal.SIGUSR1, signal.SIGUSR2)
"""These are for the user's handlers. They end no process but the script."""

DRAIN_SECONDS = 20.0
"""How long a signalled host agent or coordinator serves on, before it ends its procs."""

CLEANUP_SECONDS = 8.0
"""How long those procs then get to clean up and exit."""

GONE_SECONDS = 30.0
"""The time from the signal by which a host agent or coordinator has exited."""


def block() -> None:
    """Keep these signals pending, in this thread and in the processes that it forks."""
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING + WARNING)


def unblock() -> None:
    """Undo `block`. A signal that came meanwhile is delivered now."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING + WARNING)
