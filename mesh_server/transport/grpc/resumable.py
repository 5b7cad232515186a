"""A stream between hosts that resumes on a new connection when one breaks.

Each message is numbered and kept until the other end acknowledges it. A new connection begins by
sending again all that is kept, and the reader drops what it has seen. So nothing is lost, repeated
or reordered, however often the connection breaks, until the stream is closed or its peer is lost.
"""

import asyncio
import collections
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any

import grpc

from mesh_api.v1.endpoints_pb2 import DeliverRequest, DeliverResponse
from mesh_api.v1.host_pb2 import ControlRequest, ControlResponse
from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import MIB
from mesh_server.transport.grpc import rpc, tcp, traffic
from mesh_server.transport.grpc.duplex import Duplex, Requests
from mesh_server.transport.grpc.host_lease import REFUSAL_SECONDS, HostLease
from mesh_server.transport.tasks import ErrorHandler, Tasks

_WINDOW = 32 * MIB  # Unacknowledged bytes at which the writer pauses.
_ACKNOWLEDGE_AT = 4 * MIB
_TRANSFER = 64 * 1024  # Bytes under way that could crowd out another stream on a slow link.
_OVERHEAD = 1024  # Bytes that a kept message costs beyond its encoding.
_POLL_SECONDS = 0.005
_REDIAL_SECONDS = 0.1
_SILENCE = "nothing came back"
# The statuses that a broken connection can give. See also `rpc.is_internal_error`.
_WORTH_RETRYING = (
    grpc.StatusCode.OK,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.INTERNAL,
)

OpenChannel = Callable[[list[tuple[str, int]]], grpc.aio.Channel]
"""Returns a new channel, with these further options."""

Numbered = ControlRequest | ControlResponse | DeliverRequest | DeliverResponse
"""A message of a resumable stream. Its `receipt` has its number, and what its sender received."""


class Ledger:
    """Numbers one end's messages, and keeps each until it is acknowledged. It does no I/O."""

    def __init__(self) -> None:
        self._kept: collections.deque[tuple[Numbered, int]] = collections.deque()
        self._kept_bytes = 0
        self._acknowledged = 0
        self._sent = 0
        self._received = 0
        self._unacknowledged_bytes = 0

    @property
    def has_room(self) -> bool:
        """Whether another message may be numbered."""
        return self._kept_bytes < _WINDOW

    @property
    def owes_receipt(self) -> bool:
        """Whether so much has come in that it should be acknowledged now."""
        return self._unacknowledged_bytes >= _ACKNOWLEDGE_AT

    @property
    def is_transferring(self) -> bool:
        """Whether a large amount is under way, in either direction."""
        return max(self._kept_bytes, self._unacknowledged_bytes) >= _TRANSFER

    def rewind(self) -> None:
        """Begin a new connection, on which all unacknowledged messages are sent again."""
        self._sent = self._acknowledged

    def add(self, message: Numbered) -> None:
        """Number a message, and keep it."""
        size = message.ByteSize() + _OVERHEAD
        self._kept.append((message, size))
        self._kept_bytes += size
        message.receipt.number = self._acknowledged + len(self._kept)

    def next_unsent(self) -> Numbered | None:
        """Return the oldest message that this connection has not carried."""
        if self._sent == self._acknowledged + len(self._kept):
            return None
        self._sent += 1
        return self._kept[self._sent - self._acknowledged - 1][0]

    def add_receipt(self, message: Numbered) -> None:
        """Write into `message` what this end has received."""
        message.receipt.received, self._unacknowledged_bytes = self._received, 0

    def accept(self, message: Numbered) -> bool:
        """Take in a message's receipt, and return whether its content is new."""
        receipt = message.receipt
        received, number = receipt.received, receipt.number
        if received > self._acknowledged + len(self._kept) or number > self._received + 1:
            raise ProtocolError("a message was numbered out of turn")
        while self._acknowledged < received:
            self._kept_bytes -= self._kept.popleft()[1]
            self._acknowledged += 1
        self._sent = max(self._sent, self._acknowledged)
        if number <= self._received:
            return False
        self._received = number
        self._unacknowledged_bytes += message.ByteSize() + _OVERHEAD
        return True


class Resumable(Duplex[Any, Any]):
    """Carries the messages of `content` over one connection after another. Not thread-safe.

    `blank` makes an empty outgoing message. `on_lost` is called once, with the reason, if the other
    end is silent for `lease` seconds, has closed its port, refuses the stream or sends something
    malformed. A bug at this end goes to `on_error` instead. Either way the stream is closed.

    With `on_silence`, the stream outlasts a silence or a closed port, and its owner decides. That
    is called with the reason when a silence has lasted for the lease, and with None when it ends.
    """

    def __init__(
        self,
        content: Duplex[Any, Any],
        blank: Callable[[], Numbered],
        lease: float,
        on_lost: Callable[[str], None],
        on_error: ErrorHandler,
        on_silence: Callable[[str | None], None] | None = None,
    ) -> None:
        super().__init__(asyncio.get_running_loop())
        self.closed = False
        self._content = content
        self._blank = blank
        self._on_lost = on_lost
        self._on_error = on_error
        self._on_silence = on_silence
        self._is_silent = False
        self._tasks = Tasks(self._fail)
        self._ledger = Ledger()
        self._lease = HostLease(lease, self._loop.time())
        self._last_error = _SILENCE
        """The last thing that went wrong since a connection worked."""
        self._last_message = self._loop.time()
        self._meter: traffic.SocketMeter | None = None
        self._pair = traffic.HostPair()
        self._settled = asyncio.Event()
        """Clear from the moment that a connection breaks, for as long as the port refuses."""
        self._settled.set()
        self._beat_due = True
        self._headers: asyncio.Future[Any] | None = None
        self._connection: asyncio.Task[Any] | None = None
        self._dialler: asyncio.Task[None] | None = None
        self._open_channel: OpenChannel | None = None
        self._prober: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(self._lease.beat_seconds, self._beat)
        content.carrier = self

    def take(self) -> Numbered | None:
        """Return a message to send again, a new one, or a bare receipt."""
        ledger = self._ledger
        message = ledger.next_unsent()
        if message is None and ledger.has_room and (fresh := self._content.take()) is not None:
            ledger.add(fresh)
            message = ledger.next_unsent()
        if message is None and (self._beat_due or ledger.owes_receipt):
            message = self._blank()
        if message is not None:
            ledger.add_receipt(message)
            self._beat_due = False
        return message

    def handle(self, message: Numbered) -> None:
        """Pass on a message that is new."""
        was_full = not self._ledger.has_room
        self._last_message = now = self._loop.time()
        self._lease.on_message(now)
        self._settled.set()
        if self._is_silent:
            self._report_silence(None)
        if self._ledger.accept(message):
            self._content.handle(message)
        if self._ledger.is_transferring:
            self._pair.last_transfer = now
        if was_full or self._beat_due or self._ledger.owes_receipt:
            self.wake()

    async def carry(
        self, messages: AsyncIterable[Any], write: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Use a connection until it breaks, or another takes its place."""
        while self._connection and not self._connection.done():  # Its writer must stop first.
            self._disconnect()
            await asyncio.wait([self._connection])
        if self.closed:
            return
        if isinstance(messages, Requests):
            self._meter = traffic.SocketMeter(traffic.peer_key(tcp.peer(messages.context)))
            self._pair = traffic.host_pair(messages.context.invocation_metadata() or ())
        self._ledger.rewind()
        self._lease.on_connected(self._loop.time())
        self._beat_due = True
        self._connection = connection = self._tasks.start(self._run_connection(messages, write))
        try:
            await asyncio.wait([connection])
        finally:
            connection.cancel()
            self._stop_probing()

    async def _run_connection(
        self, messages: AsyncIterable[Any], write: Callable[[Any], Awaitable[None]]
    ) -> None:
        try:
            await self.run(messages, write)
        except ProtocolError as error:
            self._lose(f"it sent something malformed: {error}")

    def dial(
        self, open_channel: OpenChannel, start: Callable[[Any], Any], metadata: tcp.Metadata = ()
    ) -> None:
        """Keep a connection open. `start` begins the call, which has `metadata`, on a channel."""
        self._pair, self._open_channel = traffic.host_pair(metadata), open_channel
        self._dialler = self._tasks.start(self._keep_dialling(open_channel, start))

    async def written(self) -> None:
        """Wait until all that was queued has gone to a connection."""
        while not (self.idle or self.closed):
            await asyncio.sleep(_POLL_SECONDS)

    async def settled(self) -> None:
        """If the connection has just broken, wait to see whether the other end's port is closed."""
        await self._settled.wait()

    @property
    def peer_gives_up_at(self) -> float:
        """The loop's time by which the other end, if it still runs, has found this end lost."""
        return self._lease.peer_expiry()

    def _lose(self, reason: str) -> None:
        if not self.closed:
            self.close()
            self._on_lost(reason)

    def _fail(self, error: BaseException) -> None:
        self.close()
        self._on_error(error)

    def close(self) -> None:
        """End the stream, and drop what is unsent."""
        self.closed = True
        self._settled.set()
        self._ledger = Ledger()
        self._timer.cancel()
        if self._headers:
            self._headers.cancel()
        self._disconnect()
        if self._dialler and self._dialler is not asyncio.current_task():
            self._dialler.cancel()
        for task in filter(None, [self._connection, self._dialler]):
            task.add_done_callback(self._forget_task)

    def _forget_task(self, task: asyncio.Task[Any]) -> None:
        """Drop an ended task. Its frames refer to its call, for which gRPC keeps a connection."""
        self._headers = None
        if task is self._connection:
            self._connection = None
        elif task is self._dialler:
            self._dialler = None

    async def _keep_dialling(self, open_channel: OpenChannel, start: Callable[[Any], Any]) -> None:
        while not self.closed:
            began, (tag, options) = self._loop.time(), traffic.new_tag()
            self._meter = traffic.SocketMeter(tag)
            # A new channel each time, so that no backoff carries over.
            async with open_channel(options) as channel:
                call = start(channel)
                self._headers = asyncio.ensure_future(call.initial_metadata())
                await self.carry(call, call.write)
                if had_worked := self._last_message >= began:
                    self._last_error = _SILENCE
                details = await self._check_status(call) if call.done() else None
                self._on_attempt_ended(details, had_worked=had_worked)
            if not had_worked:
                await asyncio.sleep(_REDIAL_SECONDS)

    async def _check_status(self, call: Any) -> str:
        """Act on the status of a call that has ended, and return its text."""
        code, details = await call.code(), await call.details() or ""
        if code not in _WORTH_RETRYING or rpc.is_internal_error(code, details):
            self._lose(str(rpc.error_of(code, details)))
        elif code is grpc.StatusCode.UNAVAILABLE:
            self._last_error = details
        return details

    def _on_attempt_ended(self, details: str | None, *, had_worked: bool) -> None:
        """Lose a peer whose port stays closed. `details` is None if this end gave up the call."""
        was_refused = tcp.is_refusal(details)
        self._lease.on_attempt_ended(self._loop.time(), was_refused=was_refused)
        if self.closed or not (was_refused or (had_worked and details is not None)):
            self._settled.set()
        else:
            self._settled.clear()
        if self._lease.is_refused and not self._on_silence:
            self._lose(f"its agent's port has refused connections for {REFUSAL_SECONDS:g} s")

    def _look_for_bytes(self, now: float) -> None:
        """Renew the lease for what has moved without completing a message on this stream."""
        lease, meter = self._lease, self._meter
        if meter and now - self._last_message < 1.25 * lease.beat_seconds:
            meter.reset()  # A reading is costly, and a timely heartbeat makes it needless.
        elif meter and self._is_connected and meter.has_moved(lease.beat_seconds / 2):
            lease.on_bytes(now)
            self._pair.last_transfer = now
        lease.on_other_transfer(self._pair.last_transfer)

    @property
    def _is_connected(self) -> bool:
        """Whether a call is under way that the other end has begun to serve."""
        is_open = bool(self._connection and not self._connection.done())
        return is_open and (self._headers is None or self._headers.done())

    def _report_silence(self, reason: str | None) -> None:
        if self._on_silence and self._is_silent != (reason is not None):
            self._is_silent = reason is not None
            self._on_silence(reason)

    def _beat(self) -> None:
        now, lease = self._loop.time(), self._lease
        lease.on_beat(delay=now - self._timer.when())
        self._look_for_bytes(now)
        reason = f"no answer for {lease.seconds:g} s ({self._last_error})"
        if lease.has_expired(now) and not self._on_silence:
            self._lose(reason)
            return
        self._report_silence(reason if lease.silence(now) > lease.seconds else None)
        is_established = bool(self._headers and self._headers.done())
        if self._open_channel and lease.should_redial(now, is_established=is_established):
            if not is_established:
                self._disconnect()
            elif not self._prober or self._prober.done():
                self._prober = self._tasks.start(self._redial_if_quicker(self._open_channel))
        self._beat_due = True
        self.wake()
        self._timer = self._loop.call_later(lease.beat_seconds, self._beat)

    async def _redial_if_quicker(self, open_channel: OpenChannel) -> None:
        """Give up a silent connection, but only once a new one has had a prompt answer.

        Behind a long queue the old one still works, and a new one's handshake could take longer
        than the lease.
        """
        heard, seconds = self._lease.last_heard, self._lease.dial_seconds
        while self._lease.last_heard == heard:
            async with open_channel([]) as channel:
                if await _gets_an_answer(channel, seconds):
                    break
        if self._lease.last_heard == heard:
            self._disconnect()

    def _stop_probing(self) -> None:
        prober, self._prober = self._prober, None
        if prober:
            prober.cancel()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.cancel()


async def _gets_an_answer(channel: grpc.aio.Channel, seconds: float) -> bool:
    """Return whether a new channel connects in time, or is refused."""
    undecided = grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING
    try:
        async with asyncio.timeout(seconds):
            while (state := channel.get_state(try_to_connect=True)) in undecided:
                await channel.wait_for_state_change(state)
    except TimeoutError:
        return False
    return True
