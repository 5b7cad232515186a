"""What mypy knows about a user's program."""

import subprocess
import sys

# An ignore comment that silences nothing is an error, so each one is a mistake that must be caught.
PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

from mesh_client import (
    Accumulator, Actor, Channel, Future, Point, Port, PortReceiver, ProcMesh, ValueMesh,
    concurrent_endpoint, endpoint, get_or_spawn_controller, per_rank, send, this_host,
)


class Trainer(Actor):
    @endpoint
    def step(self, batch: list[int], *, lr: float = 0.1) -> float:
        return lr

    @endpoint()
    def twice(self) -> float:
        assert_type(self.step([1]), float)
        return self.step("batch")  # type: ignore[arg-type]

    @endpoint(explicit_response_port=True)
    def later(self, port: Port[str], key: int) -> None:
        port.send(key)  # type: ignore[arg-type]

    @endpoint
    def losses(self, steps: int) -> Iterator[float]:
        yield from self.losses(steps - 1)


class Tuned(Trainer):
    @endpoint
    def step(self, batch: list[int], *, lr: float = 0.1) -> float:
        return super().step(batch, lr=lr / 2)


class Server(Actor):
    @endpoint
    async def load(self, path: str) -> int:
        return len(await self.fetch(path))

    @concurrent_endpoint
    async def fetch(self, path: str) -> bytes:
        return b""

    @concurrent_endpoint
    async def tokens(self, prompt: str) -> AsyncIterator[str]:
        yield prompt


procs = this_host().spawn_procs({"gpus": 2})
assert_type(procs.slice(gpus=0), ProcMesh)
trainers = procs.spawn("trainers", Trainer)

assert_type(trainers.step.call([1], lr=0.5), Future[ValueMesh[float]])
assert_type(trainers.step.call([1]).get().item(gpus=0), float)
assert_type(list(trainers.step.call([1]).get()), list[tuple[Point, float]])
assert_type(trainers.step.call_settled([1]).get(), ValueMesh[float | Exception])
assert_type(trainers.slice(gpus=0).step.call_one([1]).get(timeout=1), float)
assert_type(trainers.flatten("all").twice.choose().result(), float)
assert_type(trainers.step.stream([1]), Iterator[Future[float]])
assert_type(trainers.step.options(timeout=1).call_one(per_rank([[1], [2]])), Future[float])
assert_type(trainers.later.call_one(3), Future[str])
assert_type(trainers.stop(), Future[None])
assert_type(get_or_spawn_controller("one", Tuned).get().step.call_one([]), Future[float])
assert_type(Accumulator(trainers.step, "", lambda a, b: f"{a}{b}").accumulate([1]), Future[str])

port, receiver = Channel[float].open()
assert_type(receiver, PortReceiver[float])
assert_type(receiver.recv().get(), float)
send(trainers.step, ([1],), {}, port)
assert_type(list(receiver), list[float])

assert_type(list(trainers.losses.options(timeout=1).iter(3)), list[float])
assert_type(next(trainers.losses.iter_all(3)), ValueMesh[float])
trainers.losses.iter("three")  # type: ignore[arg-type]
trainers.twice.iter()  # type: ignore[misc]

trainers.step.call()  # type: ignore[call-arg]
trainers.step.call("batch")  # type: ignore[arg-type]
trainers.step.call_one([1], rate=0.1)  # type: ignore[call-arg]
trainers.step.choose([1], lr="high")  # type: ignore[arg-type]
trainers.step.stream([1.5])  # type: ignore[list-item]
trainers.step.broadcast(None)  # type: ignore[arg-type]
trainers.step.call([1], lr=per_rank(["high", "low"]))  # type: ignore[arg-type]
trainers.later.call_one("key")  # type: ignore[arg-type]
trainers.leap.call()  # type: ignore[attr-defined]
loss: str = trainers.step.call_one([1]).get()  # type: ignore[assignment]
procs.spawn("numbers", int)  # type: ignore[type-var]


async def main() -> None:
    async with this_host().spawn_procs() as procs:
        server = await procs.spawn("server", Server)
        assert_type(await server.load.call_one("path"), int)
        assert_type(await server.fetch.call("path"), ValueMesh[bytes])
        assert_type(await server.fetch.choose("path").as_asyncio(), bytes)
        assert_type([each async for each in server.tokens.iter("prompt")], list[str])
        await server.fetch.call(404)  # type: ignore[arg-type]
"""

CONFIG = """
[mypy]
strict = True
follow_imports = silent
cache_dir = /dev/null

[mypy-torch.*,numpy.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def test_mypy_follows_types_through_calls_and_rejects_wrong_ones(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "program.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
