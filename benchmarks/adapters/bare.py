"""The floor of a call: forked processes that answer pickles on a socket, with no runtime at all."""

import os
import pickle
import socket
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from benchmarks.worker import Worker

DEATH = EOFError

_LARGEST = 20_000
_WINDOW = 200  # Calls in flight. With more, both sockets would fill and both ends block.


def _serve(connection: socket.socket) -> NoReturn:
    worker = Worker()
    try:
        while request := connection.recv(_LARGEST):
            method, args = pickle.loads(request)
            connection.send(pickle.dumps(getattr(worker, method)(*args)))
    finally:
        os._exit(0)


def _fork() -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        if os.fork() == 0:
            _serve(theirs)
    return ours


def _answer(connection: socket.socket) -> Any:
    return pickle.loads(connection.recv(_LARGEST))


class _Sockets:
    def __init__(self, count: int, restarts: int = 0) -> None:
        self._connections = [_fork() for _ in range(count)]
        self._restarts = restarts

    def call_one(self, method: str, *args: object) -> Any:
        try:
            self._connections[0].send(pickle.dumps((method, args)))
            return _answer(self._connections[0])
        except (EOFError, ConnectionError):
            if not self._restarts:
                raise
            self._connections = [_fork()]
            return self.call_one(method, *args)

    def begin(self, method: str, *args: object) -> Callable[[], Any]:
        self._connections[0].send(pickle.dumps((method, args)))
        return lambda: _answer(self._connections[0])

    def call(self, method: str, *args: object) -> list[Any]:
        request = pickle.dumps((method, args))
        for connection in self._connections:
            connection.send(request)
        return list(map(_answer, self._connections))

    def pipeline(self, method: str, arguments: Iterable[object]) -> list[Any]:
        [connection], answers, waiting = self._connections, [], 0
        for argument in arguments:
            connection.send(pickle.dumps((method, (argument,))))
            waiting += 1
            if waiting == _WINDOW:
                answers += [_answer(connection) for _ in range(_WINDOW // 2)]
                waiting //= 2
        return answers + [_answer(connection) for _ in range(waiting)]

    def stop(self) -> None:
        for connection in self._connections:
            connection.shutdown(socket.SHUT_RDWR)


def spawn(count: int) -> _Sockets:
    """Fork `count` workers from the trial, with whatever it has imported."""
    return _Sockets(count)


def spawn_mortal(restarts: int) -> _Sockets:
    """Fork a worker. With `restarts`, a call that finds it dead forks another."""
    return _Sockets(1, restarts)
