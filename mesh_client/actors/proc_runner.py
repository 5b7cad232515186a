"""Runs the user's code in a proc: its bootstrap, and then its actors."""

from abc import ABC, abstractmethod

from mesh_api.v1.agent_pb2 import Breakdown, Construct, ProcEvent, Supervise
from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_client.actors.async_runner import AsyncActorRunner
from mesh_client.actors.cuda_check import warn_of_late_cuda_settings
from mesh_client.actors.runner import ActorRunner
from mesh_client.actors.sync_runner import SyncActorRunner, resolve
from mesh_client.calls import scope
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.debugging import breakpoints, probes
from mesh_client.meshes import log_options
from mesh_client.telemetry import switch
from mesh_client.workspace import reload
from mesh_server.agent.executor import Executor, SerialExecutor, Work
from mesh_server.agent.mailbox import Mailbox
from mesh_server.agent.proc import Pickles, Proc
from mesh_server.host.processes.proc_setup import follow_thread_setting
from mesh_server.transport import codec


class ProcRunner(ABC):
    """The SDK's implementation of the agent's `Runner`, but for how the proc ends."""

    scope: scope.Scope
    """That of code outside any actor."""

    is_outermost = True
    """Whether the process is this proc, and does not merely hold it."""

    def __init__(self, executor: Executor) -> None:
        if self.is_outermost:
            switch.prepare_for_job()
        self.executor = executor
        self._held: list[ActorRunner] | None = []
        self._supervisor: SerialExecutor | None = None

    @abstractmethod
    def exit(self) -> None:
        """End the proc, as the coordinator asked."""

    @abstractmethod
    def abandon(self, failure: Failure) -> None:
        """Learn that the proc has lost its job."""

    def start(self, proc: Proc, bootstrap: Pickles) -> None:
        """Run the bootstrap, if any. A job's first proc here also serves the user's threads."""
        self.scope = scope.Scope(scope.ProcContext(proc), scope.OwnedMeshes())
        scope.process_scopes.setdefault(proc.job, self.scope)
        if self.is_outermost:
            scope.outermost = self.scope
        for feature in (breakpoints, probes, log_options, reload):
            feature.install(self.scope.ctx, is_outermost=self.is_outermost)
        if switch.active:
            switch.active.install(self.scope.ctx, is_outermost=self.is_outermost)
        if bootstrap.shared:
            serial_executor = self.executor.serial_executor("bootstrap")
            serial_executor.submit(lambda: self._bootstrap(serial_executor, bootstrap))
        else:
            self._release()

    def construct(self, mailbox: Mailbox, command: Construct, pickles: Pickles) -> ActorRunner:
        """Make an actor, which starts once the bootstrap has returned."""
        kind = AsyncActorRunner if command.is_async else SyncActorRunner
        args = self.scope.ctx, mailbox, command, pickles
        cell = switch.active.cell(command.is_async, *args) if switch.active else kind(*args)
        if self._held is None:
            self._start(cell)
        else:
            self._held.append(cell)
        return cell

    def supervise(self, command: Supervise) -> None:
        """Handle, on a thread of its own, a failure of something made outside any actor."""
        self._on_supervisor(lambda: self._supervise(command))

    def retire(self) -> None:
        """Let the supervisor's thread go, once it has handled what it was given."""
        if supervisor := self._supervisor:
            supervisor.submit(supervisor.close)

    def _on_supervisor(self, job: Work) -> None:
        self._supervisor = self._supervisor or self.executor.serial_executor("mesh-supervisor")
        self._supervisor.submit(job)

    def _supervise(self, command: Supervise) -> None:
        scope.current.set(self.scope)
        callback = self.scope.owned.on_failure(command.proc_mesh)
        try:
            if callback and resolve(callback(self.scope.ctx.failures.get(command.failure))):
                return
        except BaseException as error:
            self._on_unhandled(command.failure, error)
        else:
            self._on_unhandled(command.failure, None)

    def _on_unhandled(self, failure: Failure, error: BaseException | None) -> None:
        """Fail this proc in turn. `error` is what its `on_failure` raised, if anything."""
        casualty = Casualty(summary="owned it, and did not handle the failure")
        if error:
            casualty = RemoteException.of(error).as_casualty("while handling that failure")
        self.scope.ctx.proc.emit(ProcEvent(failed=Breakdown(casualty=casualty, cause=failure)))

    def _bootstrap(self, serial_executor: SerialExecutor, pickles: Pickles) -> None:
        proc = self.scope.ctx.proc
        scope.current.set(self.scope)
        try:
            function = codec.load_flat(pickles.shared)
            with warn_of_late_cuda_settings():
                resolve(function())
            follow_thread_setting()
        except BaseException as error:
            casualty = RemoteException.of(error).as_bootstrap_casualty()
            serial_executor.close()
            proc.emit(ProcEvent(failed=Breakdown(casualty=casualty)))
        else:
            serial_executor.close()
            proc.loop.call_soon_threadsafe(self._release)

    def _release(self) -> None:
        held, self._held = self._held or [], None
        self.scope.ctx.proc.emit(ProcEvent(started=0))
        for cell in held:
            self._start(cell)

    def _start(self, cell: ActorRunner) -> None:
        try:
            if not cell.has_ended:
                cell.start(self.executor)
        except RuntimeError as error:
            cell.fail(error, "to get a thread")
