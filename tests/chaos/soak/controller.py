"""The script of a soak. It does the "CALLS CYCLES" of each line on stdin, interleaved."""

import itertools
import sys

from mesh_client import Actor, attach_to_workers, endpoint, this_host
from mesh_client.rdma import RDMABuffer
from mesh_server.model.limits import MIB

_PIPELINED = 500


class Worker(Actor):
    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def call(self, other, calls):
        _call(other, calls)

    @endpoint
    def visit(self, others):
        """Leave a trace of every kind with each of the others, and with the job."""
        print("visiting", file=sys.stderr)
        buffer = RDMABuffer(bytearray(8))
        for other in others:
            other.echo.call_one(bytes(2 * MIB)).get()
            other.answer.call_one(buffer).get()

    @endpoint
    def answer(self, buffer):
        buffer.write_from(b"answered").get()


def _call(worker, calls):
    for start in range(0, calls, _PIPELINED):
        numbers = range(start, min(start + _PIPELINED, calls))
        answers = [worker.echo.call_one(number) for number in numbers]
        assert [answer.get() for answer in answers] == list(numbers)


class Soak:
    """Has a long-lived worker on the controller's host, and on each of the others."""

    def __init__(self, credentials, addresses):
        hosts = attach_to_workers(workers=addresses, ca=credentials)
        places = [this_host(), *(hosts.slice(hosts=host) for host in range(len(addresses)))]
        procs = [place.spawn_procs() for place in places]
        self._workers = [each.spawn("workers", Worker) for each in procs]
        self._turns = itertools.cycle(zip(places, procs, strict=True))

    def call(self, calls):
        """Half go from the controller to the workers, and half from each worker to the next."""
        workers = self._workers
        share = -(-calls // (2 * len(workers)))
        for worker, other in zip(workers, [*workers[1:], workers[0]], strict=True):
            _call(worker, share)
            worker.call.call_one(other, share).get()

    def cycle(self):
        """Spawn and stop a proc that talks with every worker, and an actor in a worker's proc."""
        place, procs = next(self._turns)
        with place.spawn_procs() as fresh:
            fresh.logging_option(stream_to_client=False).get()
            visitor, guest = fresh.spawn("visitor", Worker), procs.spawn("guest", Worker)
            visitor.visit.call_one([*self._workers, guest]).get()
            for worker in self._workers:
                worker.call.call_one(visitor, 1).get()
            self._workers[0].call.call_one(guest, 1).get()
            guest.stop().get()


def main(credentials, *addresses):
    soak = Soak(credentials, addresses)
    for line in sys.stdin:
        calls, cycles = map(int, line.split())
        for _ in range(cycles):
            soak.call(-(-calls // cycles))
            soak.cycle()
            print("done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
