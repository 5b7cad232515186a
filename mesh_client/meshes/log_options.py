"""A mesh's logging options: how a script sets them, and how a proc applies them."""

import functools
import logging
import math
import numbers
import os

from mesh_api.v1.logs_pb2 import ConfirmRequest, LogSetting, SetOptionsRequest
from mesh_client.calls.future import Future, following
from mesh_client.calls.scope import ProcContext
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.log_level import LEVEL_VARIABLE


def set_options(
    ctx: ProcContext,
    mesh: int,
    stream_to_client: bool,
    aggregate_window_sec: float | None,
    level: int,
) -> Future[None]:
    """Return a future that finishes when the options of a proc mesh are in force."""
    if aggregate_window_sec is not None:
        _check_window(aggregate_window_sec, stream_to_client)
    if not isinstance(level, int):
        raise TypeError(f"level must be a number such as logging.INFO, not {level!r}")
    if not 0 <= level <= 255:
        raise ValueError(f"level must be from 0 to 255, not {level}")
    request = SetOptionsRequest(
        mesh=mesh,
        stream_to_client=bool(stream_to_client),
        window_seconds=aggregate_window_sec or 0,
        level=level,
    )
    services = ctx.proc.coordinator
    work = services.start_in_turn(mesh, lambda: services.logs.SetOptions(request))
    return following(work, lambda _: None)


def install(ctx: ProcContext, *, is_outermost: bool) -> None:
    """Called on the I/O loop when a proc starts, before its bootstrap."""
    owns_logging = is_outermost and ctx.proc.id != CONTROLLER
    ctx.proc.observers["log_setting"].append(functools.partial(_obey, ctx, owns_logging))
    if owns_logging:
        # The last resort serves only while there is no handler, so `basicConfig` still works.
        if logging.lastResort:
            logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
        if level := os.environ.pop(LEVEL_VARIABLE, None):
            _set_level(int(level))
        elif not logging.root.handlers:
            _set_level(logging.INFO)


def _check_window(window: object, stream_to_client: bool) -> None:
    if not stream_to_client:
        raise ValueError(f"aggregate_window_sec={window!r} needs stream_to_client=True")
    if not isinstance(window, numbers.Real):
        raise TypeError(f"aggregate_window_sec must be a number of seconds or None, not {window!r}")
    if not 0 <= float(window) < math.inf:
        raise ValueError(f"aggregate_window_sec must be finite and not negative, not {window!r}")


def _obey(ctx: ProcContext, owns_logging: bool, setting: LogSetting) -> None:
    if owns_logging:
        _set_level(setting.level)
    request = ConfirmRequest(proc=ctx.proc.id.to_proto(), version=setting.version)
    ctx.proc.coordinator.start(lambda: ctx.proc.coordinator.logs.Confirm(request))


def _set_level(level: int) -> None:
    logging.root.setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)
