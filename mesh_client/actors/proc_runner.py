"""`ProcRunner`: runs the user's code in a proc, first its bootstrap and then its actors."""

import asyncio
import atexit
from abc import ABC, abstractmethod

from mesh_api.v1.agent_pb2 import Breakdown, Construct, ProcEvent, Supervise
from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_client.actors import hooks, log_level
from mesh_client.actors.async_runner import AsyncActorRunner
from mesh_client.actors.cuda_check import warn_of_late_cuda_settings
from mesh_client.actors.deadlocks import DeadlockDetector
from mesh_client.actors.finishing import Finisher
from mesh_client.actors.runner import ActorRunner, resolve
from mesh_client.actors.sync_runner import SyncActorRunner
from mesh_client.actors.world import WorldMember
from mesh_client.calls import features, receiver, scope, watching
from mesh_client.calls.port_holders import HolderWatches
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_server.agent.executor import Executor, SerialExecutor, Work
from mesh_server.agent.mailbox import Mailbox
from mesh_server.agent.proc import Pickles, Proc
from mesh_server.host.processes.proc_setup import follow_thread_setting
from mesh_server.model.ids import ProcId
from mesh_server.transport import codec
from mesh_server.transport.codec import script
from mesh_server.transport.codec.script import guests
from mesh_server.transport.codec.script.records import Visit

_COLLECTION_DELAYS = (0, 1, 10, 100)
"""The seconds between tries to free a guest's code. Its actors and calls may outlast it a while."""


class ProcRunner(ABC):
    """The SDK's `ProcHandler`. A subclass for each kind of proc says how that proc ends."""

    scope: scope.Scope
    """The scope of the proc's code outside any actor."""

    owns_process = True
    """Whether the process is this proc, and does not merely hold it."""

    def __init__(self, executor: Executor, *, is_controller: bool = False) -> None:
        features.install_built_in()
        for hook in hooks.before_join if self.owns_process else ():
            hook(is_controller)
        self.executor = executor
        self._unstarted: list[ActorRunner] | None = []
        """The actors that wait for the bootstrap. None once that has returned."""
        self._supervisor: SerialExecutor | None = None
        self._has_ended = False

    @abstractmethod
    def _exit(self) -> None:
        """End the proc, once what it has sent has left."""

    @abstractmethod
    def abort(self, failure: Failure) -> None:
        """End the proc now: it has lost its job, or the runtime has hit a bug of its own."""

    def start(self, proc: Proc, bootstrap: Pickles) -> None:
        """Run the hooks, and then the bootstrap if there is one."""
        ctx = scope.ProcContext(proc, owns_process=self.owns_process)
        self.scope = scope.Scope(ctx, scope.OwnedMeshes())
        scope.process_scopes.setdefault(proc.job, self.scope)
        if self.owns_process:
            scope.outermost = self.scope
            guests.watchers[proc.job] = self._watch_guest
        for serve in (Finisher, DeadlockDetector, HolderWatches, receiver.serve_room_requests):
            serve(ctx)
        self._world = WorldMember(ctx)
        log_level.follow_mesh_setting(ctx)
        for hook in hooks.on_proc_start:
            hook(ctx)
        if bootstrap.shared:
            executor = self.executor.serial_executor("bootstrap")
            executor.submit(lambda: self._bootstrap(executor, bootstrap))
        else:
            self._start_actors()

    def construct(self, mailbox: Mailbox, command: Construct, pickles: Pickles) -> ActorRunner:
        """Make an actor, which starts once the bootstrap has returned."""
        kind = AsyncActorRunner if command.is_async else SyncActorRunner
        actor = kind(self.scope.ctx, mailbox, command, pickles)
        if self._unstarted is None or command.during_bootstrap:
            self._start(actor)
        else:
            self._unstarted.append(actor)
        return actor

    def supervise(self, command: Supervise) -> None:
        """Handle, on a thread of its own, the failure of a mesh spawned outside any actor."""
        self._on_supervisor(lambda: self._supervise(command))

    def exit(self) -> None:
        """End the proc in order, as the coordinator asked."""
        self._run_end_hooks()
        self._exit()

    def _run_end_hooks(self) -> None:
        if hasattr(self, "scope") and not self._has_ended:
            self._has_ended = True
            if self.owns_process:
                guests.watchers.pop(self.scope.ctx.job, None)
            self.scope.ctx.unread.show_all()
            hooks.on_proc_end.notify(self.scope.ctx)

    def _watch_guest(self, visit: Visit) -> None:
        """Free a guest's code once it has left. That may run finalizers, so not on the I/O loop."""
        ctx = self.scope.ctx

        def submit(work: Work) -> None:
            if not (ctx.proc.closed or self._has_ended):
                self._on_supervisor(work)

        async def watch() -> None:
            await watching.end_of(ctx, ProcId(visit[1], 0))
            submit(lambda: guests.on_left(visit))
            for delay in _COLLECTION_DELAYS:
                await asyncio.sleep(delay)
                submit(guests.collect)

        ctx.proc.loop.call_soon_threadsafe(lambda: ctx.proc.tasks.start(watch()))

    def _on_supervisor(self, work: Work) -> None:
        self._supervisor = self._supervisor or self.executor.serial_executor("mesh-supervisor")
        self._supervisor.submit(work)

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

    def _bootstrap(self, executor: SerialExecutor, pickles: Pickles) -> None:
        proc = self.scope.ctx.proc
        scope.current.set(self.scope)
        try:
            function = codec.load_flat(pickles.shared)
            with warn_of_late_cuda_settings():
                resolve(function())
            follow_thread_setting()
        except BaseException as error:
            casualty = RemoteException.of(error).as_bootstrap_casualty()
            executor.close()
            proc.emit(ProcEvent(failed=Breakdown(casualty=casualty)))
        else:
            executor.close()
            proc.loop.call_soon_threadsafe(self._start_actors)

    def _start_actors(self) -> None:
        actors, self._unstarted = self._unstarted or [], None
        self._world.on_bootstrapped()
        self.scope.ctx.proc.emit(ProcEvent(started=0))
        for actor in actors:
            self._start(actor)

    def _start(self, actor: ActorRunner) -> None:
        try:
            if not actor.has_ended:
                actor.start(self.executor)
        except RuntimeError as error:
            actor.fail(error, "to get a thread")


hooks.proc_environment.register(lambda: {script.SCRIPT_VARIABLE: script.script_id()})


# Exit handlers run in reverse order. The I/O loop's was registered on import, before this one, and
# the controller's comes after it. So these hooks run after the job's end, while the loop is alive.
@atexit.register
def run_exit_hooks() -> None:
    """Call the `before_exit` hooks."""
    hooks.before_exit.notify()
