"""Sets the level of Python's `logging` in a proc, as its mesh's `logging_option` says."""

import contextlib
import functools
import logging
import os

from mesh_api.v1.logs_pb2 import ConfirmRequest, LogSetting
from mesh_client.calls.scope import ProcContext
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.log_level import LEVEL_VARIABLE


def follow_mesh_setting(ctx: ProcContext) -> None:
    """Apply the level now, and whenever it changes. The script's own logging is left alone."""
    owns_logging = ctx.owns_process and ctx.proc.id != CONTROLLER
    ctx.proc.on_command("log_setting", functools.partial(_on_setting, ctx, owns_logging))
    if owns_logging:
        # The last resort serves only while there is no handler, so `basicConfig` still works.
        if logging.lastResort:
            logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
        if level := os.environ.pop(LEVEL_VARIABLE, None):
            _set_level(int(level))
        elif not logging.root.handlers:
            _set_level(logging.INFO)


def _on_setting(ctx: ProcContext, owns_logging: bool, setting: LogSetting) -> None:
    if owns_logging:
        _set_level(setting.level)
    request = ConfirmRequest(proc=ctx.proc.id.to_proto(), version=setting.version)
    coordinator = ctx.proc.coordinator

    async def confirm() -> None:
        with contextlib.suppress(UnreachableError):  # The job is ending.
            await coordinator.call(lambda: coordinator.logs.Confirm(request))

    ctx.proc.tasks.start(confirm())


def _set_level(level: int) -> None:
    logging.root.setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)
