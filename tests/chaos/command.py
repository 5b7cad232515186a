"""What `make chaos` and `make soak` share: some options, a directory, and an exit status."""

import shutil
import sys
import tempfile
from pathlib import Path

from chaos.patches import BUGS


def parse(parser):
    add = parser.add_argument
    add("--plant", nargs="+", choices=BUGS, default=[], help="bugs to put into the product")
    add("--keep", type=Path, help="a new directory for the records, which are kept in any case")
    return parser.parse_args()


def run(work, options):
    """Call `work(options, directory)`, which returns what is wrong, as lines."""
    if options.keep:
        options.keep.mkdir(parents=True)
    directory = Path(options.keep or tempfile.mkdtemp(prefix="chaos-")).absolute()
    if faults := work(options, directory):
        sys.exit("\n".join([*faults, f"the records and each process's output are in {directory}"]))
    if not options.keep:
        shutil.rmtree(directory)
