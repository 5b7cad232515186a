"""A trial's process: `python -m benchmarks.trial SYSTEM FIGURES_FILE CASE...`."""

import os
import sys
import traceback
from dataclasses import dataclass

from benchmarks.cases import CASES
from benchmarks.job import Job
from benchmarks.systems import SYSTEMS


@dataclass(frozen=True)
class Settings:
    """A class of the script, which no worker can import."""

    step: int
    rate: float = 0.1
    optimizer: str = "adam"

    def decayed(self) -> float:
        """Return the rate at this step."""
        return self.rate / (1 + self.step)


def main(system: str, figures_file: str, *cases: str) -> None:
    """Write each figure on a line as soon as it is known, so that a later hang does not lose it."""
    job = Job(SYSTEMS[system].adapter)
    with open(figures_file, "w") as figures:
        for name in cases:
            print(CASES[name].measure_on(system)(job), file=figures, flush=True)


if __name__ == "__main__":
    # No system's shutdown is measured or waited for: the pid namespace ends its processes.
    try:
        main(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
