"""What the script says of itself in the job's history: never its arguments or its source."""

import signal
import sys
import traceback

from mesh_api.v1.history_pb2 import ScriptReport
from mesh_server.agent.stacks import StackEntry, frame_of, user_entries
from mesh_server.model.failures import printable
from mesh_server.model.limits import MAX_DETAIL

_MOST_FRAMES = 40

declared = ScriptReport()
"""A launcher sets `program` before its job starts, and `exit_status` before that ends."""


def of_start() -> ScriptReport:
    """Name the program."""
    return ScriptReport(program=declared.program or printable("".join(map(str, sys.argv[:1]))))


def of_end(error: BaseException | None, status: int | None) -> ScriptReport:
    """Say how the script ends. `status` is the one that the runtime will give it, if any."""
    report = ScriptReport(is_ending=True, exit_status=status)
    if status is None and declared.HasField("exit_status"):
        report.exit_status = declared.exit_status
    if error is not None:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        report.exit_status = status or (128 + signal.SIGINT if is_interrupt else 1)
        text = "".join(traceback.format_exception_only(error)).rstrip()
        report.error = printable(text)[:MAX_DETAIL]
        calls = [
            StackEntry(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        report.frames.extend(map(frame_of, user_entries(calls)[-_MOST_FRAMES:]))
    return report
