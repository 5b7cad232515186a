"""A job with a bug in one rank, to step through with `mesh debug`.

Run it, and then in another terminal:

    mesh debug
    mesh> cast scorers ranks(:) p len(batch)
    mesh> attach scorers 2
    (Pdb) next
    (Pdb) batch.append(1.0)
    (Pdb) detach
    mesh> continue

Without the repair, the division fails and that rank pauses again, for a post-mortem.
"""

import argparse
import sys

from mesh_client import Actor, ActorError, attach_to_workers, current_rank, endpoint, this_host


class Scorer(Actor):
    @endpoint
    def mean(self, samples: list[float]) -> float:
        rank = current_rank()
        batch = samples[rank.rank :: rank.extent.nelements]
        if rank.rank == 2:
            batch = [sample for sample in batch if sample < 0]
        breakpoint()
        total = sum(batch)
        return total / len(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description="Pause four actors a host for `mesh debug`.")
    parser.add_argument("--hosts", nargs="+", metavar="ADDR", help="agents run by `mesh host`")
    parser.add_argument("--credentials", metavar="DIR", help="those of the agents")
    options = parser.parse_args()

    if options.hosts:
        hosts = attach_to_workers(workers=options.hosts, ca=options.credentials)
    else:
        hosts = this_host()
    scorers = hosts.spawn_procs({"gpus": 4}).spawn("scorers", Scorer)
    try:
        means = scorers.mean.call([float(n) for n in range(4 * len(scorers))]).get()
    except ActorError as error:
        sys.exit(str(error))
    print("means:", means.values())


if __name__ == "__main__":
    main()
