"""One attempt of a run: starts a rank in each proc, and follows them until they have all exited."""

import contextlib
import math
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mesh_api.v1.supervision_pb2 import AllowExitRequest
from mesh_client.calls.scatter import per_rank
from mesh_client.calls.scope import here
from mesh_client.cli.launch import stdin
from mesh_client.cli.launch.node import Node
from mesh_client.cli.launch.output import RankOutput
from mesh_client.cli.launch.program import Program
from mesh_client.cli.launch.rank import RankInfo, ScriptRank
from mesh_client.cli.launch.settings import Settings
from mesh_client.cli.launch.sources import Directory
from mesh_client.controller import printer
from mesh_client.errors import ActorError, MeshFailure, StoppedError, SupervisionError
from mesh_client.meshes.hosts_and_procs import HostMesh, ProcMesh
from mesh_client.meshes.monitor import MeshEvent, Monitor
from mesh_client.spmd import setup_torch_elastic_env
from mesh_server.host.processes import signals

_KILL_SECONDS = 5.0  # How long the reports of killed ranks are waited for.
_POLL_SECONDS = 0.2  # A signal that another thread takes does not wake the main one.

_News = MeshEvent | MeshFailure | signal.Signals | None
"""An event of the ranks, a failure of the helpers, a signal to the launcher, or the events' end."""


class Plan(NamedTuple):
    """What all the attempts of a run share."""

    settings: Settings
    hosts: HostMesh
    is_local: bool
    ranks_per_host: int
    directory: Directory
    program: Program
    log_directory: Path | None


class Outcome(NamedTuple):
    """How an attempt ended."""

    status: int
    """The launcher's exit status, if it was the last one."""
    report: str = ""
    may_restart: bool = False


class Attempt:
    """Runs the program once on every rank. `number` counts the attempts before it."""

    def __init__(self, plan: Plan, number: int) -> None:
        self._plan = plan
        self._settings = plan.settings
        self._number = number
        self._news: queue.SimpleQueue[_News] = queue.SimpleQueue()
        self._running: dict[int, int] = {}
        """The pid of each rank that has not exited."""
        self._outcome = Outcome(0)
        self._sent: set[signal.Signals] = set()
        """The signals with which the ranks have been asked to end."""
        self._deadline = math.inf
        self._has_killed = False
        self._forwarded = [*self._settings.ending_signals, *signals.WARNING]

    def run(self) -> Outcome:
        """Return when every rank has exited. It needs the main thread."""
        hosts = self._plan.hosts
        with contextlib.ExitStack() as stack:
            helpers = stack.enter_context(hosts.spawn_procs(on_failure=self._on_helper_failed))
            self._nodes = helpers.spawn("launcher", Node).flatten("hosts")
            # The monitor reports the ranks' failures.
            procs = hosts.spawn_procs(
                {"gpus": self._plan.ranks_per_host}, name="ranks", on_failure=lambda _: True
            )
            stack.enter_context(procs)
            try:
                self._start(procs, stack)
            except SupervisionError as error:
                return Outcome(1, str(error), may_restart=not isinstance(error, StoppedError))
            except ActorError as error:
                is_refusal = isinstance(error.exception, ValueError)
                return Outcome(1, str(error.exception if is_refusal else error))
            self._follow()
            if self._running:
                procs.stop(timeout=0).get()
        return self._outcome

    def _start(self, procs: ProcMesh, stack: contextlib.ExitStack) -> None:
        plan, settings, ctx = self._plan, self._settings, here().ctx
        logs = self._make_log_directories(procs.size())
        output = RankOutput(settings.output, settings.role, plan.ranks_per_host, logs)
        printer.sinks[procs.info.mesh] = output.write
        ranks = procs.spawn("script", ScriptRank)
        setup_torch_elastic_env(procs, settings.master_addr, settings.master_port)
        has_stdin = sys.stdin is not None
        prepared = ranks.prepare.call(
            plan.directory, list(settings.ending_signals), shares_stdin=has_stdin and plan.is_local
        )
        infos: Sequence[RankInfo] = prepared.get().values()
        first_node = self._nodes.slice(hosts=0)
        has_store = first_node.start_store.call_one(infos[0].master_port, settings.master_addr)
        variables = {
            "ROLE_NAME": settings.role,
            "TORCHELASTIC_RUN_ID": settings.run_id,
            "TORCHELASTIC_RESTART_COUNT": str(self._number),
            "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": str(has_store.get()),
        }
        if has_stdin and plan.is_local:
            stdin.share([info.stdin_socket for info in infos])
        elif has_stdin:
            feeder = procs.flatten("rank").slice(rank=0).spawn("stdin", stdin.Feeder)
            stack.enter_context(stdin.copying_to(feeder))
        request = AllowExitRequest(mesh=procs.info.mesh)
        ctx.run(lambda: ctx.proc.coordinator.supervision.AllowExit(request))
        monitor = procs.monitor().get()
        threading.Thread(target=self._watch, args=[monitor], name="mesh-ranks", daemon=True).start()
        ranks.initialized.get()  # It raises for a rank that has died before the monitor was open.
        self._running = {rank: info.pid for rank, info in enumerate(infos)}
        stack.enter_context(self._taking_signals())
        error_files = [
            str(logs / str(rank) / "error.json") if logs else "" for rank in self._running
        ]
        ranks.run.broadcast(
            plan.program,
            variables,
            self._forwarded,
            error_file=per_rank(error_files),
            has_virtual_local_rank=settings.has_virtual_local_rank,
        )

    def _make_log_directories(self, ranks: int) -> Path | None:
        if self._plan.log_directory is None:
            return None
        directory = self._plan.log_directory / f"attempt_{self._number}"
        for rank in range(ranks):
            (directory / str(rank)).mkdir(parents=True)
        return directory

    def _follow(self) -> None:
        while self._running:
            if time.monotonic() >= self._deadline:
                if self._has_killed:
                    return
                self._has_killed, self._deadline = True, time.monotonic() + _KILL_SECONDS
                self._signal_ranks(signal.SIGKILL)
            try:
                news = self._news.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(news, MeshEvent):
                self._on_event(news)
            elif isinstance(news, signal.Signals):
                self._on_signal(news)
            elif news:
                self._on_failure(news)
            else:
                self._running.clear()
                self._end(Outcome(1, "the ranks were stopped"), signal.SIGTERM)

    def _on_event(self, event: MeshEvent) -> None:
        if event.of_procs and event.kind in ("exited", "failed"):
            for rank in event.ranks:
                self._running.pop(rank, None)
        if event.failure:
            self._on_failure(event.failure)
        elif event.kind == "draining" and (self._outcome.may_restart or not self._outcome.status):
            # Kubernetes signals only the host agent, and every rank must take part in a save.
            report = "a host is being shut down, so the ranks were sent SIGTERM"
            self._end(Outcome(128 + signal.SIGTERM, report), signal.SIGTERM)

    def _on_failure(self, failure: MeshFailure) -> None:
        if not self._outcome.status:
            status = max([1, *failure.exit_codes.values()])
            self._end(Outcome(status, failure.report(), may_restart=True), signal.SIGTERM)

    def _on_signal(self, number: signal.Signals) -> None:
        if number not in self._settings.ending_signals:
            # A warning is for the program's own handler, and would kill its data loaders.
            self._signal_ranks(number, with_children=self._plan.program.needs_own_process)
        elif number == signal.SIGINT and self._outcome.status and not self._outcome.may_restart:
            self._deadline = min(self._deadline, time.monotonic())
        else:
            self._end(Outcome(128 + number, self._outcome.report), number)

    def _end(self, outcome: Outcome, number: signal.Signals) -> None:
        self._outcome = outcome
        self._deadline = min(self._deadline, time.monotonic() + self._settings.shutdown_seconds)
        if number not in self._sent:  # A second one could interrupt the save that the first began.
            self._sent.add(number)
            self._signal_ranks(number)

    def _signal_ranks(self, number: signal.Signals, *, with_children: bool = True) -> None:
        by_host: dict[int, list[int]] = {}
        for rank, pid in self._running.items():
            by_host.setdefault(rank // self._plan.ranks_per_host, []).append(pid)
        for host, pids in by_host.items():
            with contextlib.suppress(SupervisionError):
                node = self._nodes.slice(hosts=host)
                node.signal.broadcast(pids, number, with_children=with_children)

    def _on_helper_failed(self, failure: MeshFailure) -> bool:
        self._news.put(failure)
        return True

    def _watch(self, monitor: Monitor) -> None:
        with contextlib.suppress(ConnectionError, RuntimeError):  # The job has ended.
            for event in monitor:
                self._news.put(event)
        self._news.put(None)

    @contextlib.contextmanager
    def _taking_signals(self) -> Iterator[None]:
        def take(number: int, frame: object) -> None:
            self._news.put(signal.Signals(number))

        taken = {number for number in self._forwarded if signal.getsignal(number) != signal.SIG_IGN}
        previous = {number: signal.signal(number, take) for number in taken}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        while (
            not self._news.empty()
        ):  # One that came after the last exit still rules out a restart.
            if self._news.get() in list(self._settings.ending_signals):
                self._outcome = self._outcome._replace(may_restart=False)
