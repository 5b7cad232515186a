"""What happened in one job: a file of JSON lines, to which each of its processes appends.

It does not travel through the job, so it keeps what a process did just before it was killed.
Every event has a `kind`, the writer's `pid`, and a `time` on the machine's monotonic clock.

| kind | written when | facts |
| --- | --- | --- |
| born | a process of the job begins | process, role, and owner or rank, life, forked |
| gone | that process has ended | process |
| sent | before a message, a spawn or a stop | number, what, ranks |
| ended | its future has ended, or a broadcast returned | number, error, text |
| ran | an actor ran a message | sender, number, rank |
| copy | some bytes were compared with their original | what, expected, found |
| transfer | a buffer's borrower has said how it went | began, hosts, error |
| dismissed | an owner begins to stop its nested proc | |
| failure | an owner is told of a failure | report, handled |
| flood | a blocked actor was sent all that it would take | accepted, grown |
| intruded | an agent has answered a stranger | answers |
| admitted | a bulk port has let the stranger in | host |
| unpickled | the stranger's pickle was opened | |
| posted | a parcel's broadcast has returned, or was refused | parcel, mesh, rank, error |
| carried | a courier has finished with it | parcel |
| saved, cleaned | a courier has run `save`, or `__cleanup__` | mesh, rank |
| stopped | some couriers were stopped | how, mesh, ranks, hosts, began, over, errors |
| fault | a fault is over | name, began, and any process or hosts |
| stuck | the runner gave up a wait | what |
| traceback | a server has printed one | text |
| ready | every way has been used once, and no fault has begun | |
| settled | the faults are over, and the controller has waited for every future | |
| grew | a process that lived from `ready` to `settled` was measured | name, amounts |
| busy | the settled job has work again | |
| ending | the controller has loaded the last couriers | how, mesh, ranks |
| stalled | a host was briefly cut off as the controller returned | name, began, hosts |
| dropped | the controller's stderr has named work as given up | mesh, rank, method, count |
| left | the controller was ended, and the job had time to follow | ending, status, things |
"""

import json
import os
import time
import types


class History:
    """Can be sent to any process of this machine."""

    def __init__(self, path):
        self.path = os.fspath(path)

    def record(self, kind, **facts):
        """Append an event, in one write, so that those of different processes do not mix."""
        event = {"kind": kind, "time": time.monotonic(), "pid": os.getpid(), **facts}
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"{json.dumps(event)}\n".encode())

    def read(self, offset=0):
        """Return the whole events from a byte offset on, and the offset after them."""
        with open(self.path, "rb") as file:
            file.seek(offset)
            *lines, unfinished = file.read().split(b"\n")
            end = file.tell() - len(unfinished)
        return [types.SimpleNamespace(**json.loads(line)) for line in lines], end
