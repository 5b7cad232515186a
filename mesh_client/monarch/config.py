"""`monarch.config`: Monarch's settings, which tune parts that actormesh does not have.

They are kept, so that a program can read them back, in its procs too. The few values that promise
something which would not hold here are refused.
"""

import contextlib
import enum
import json
import os
from collections.abc import Iterator
from typing import Any

from mesh_client.actors import hooks
from mesh_client.monarch.defaults import DEFAULTS

__all__ = [
    "ChannelTransport",
    "Encoding",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
    "reload_config_from_env",
    "reset_config_to_defaults",
]

_VARIABLE = "MESH_MONARCH_CONFIG"


class ChannelTransport(enum.StrEnum):
    """The values of `default_transport`. actormesh chooses its transports itself."""

    Local = "local"
    Unix = "unix"
    TcpWithHostname = "tcp"
    TcpWithLocalhost = "tcp(localhost)"
    Tls = "tls"
    MetaTlsWithHostname = "metatls"
    MetaTlsWithIpV6 = "metatls(ipv6)"
    Quic = "quic"
    MetaQuicWithHostname = "metaquic"
    MetaQuicWithIpV6 = "metaquic(ipv6)"


class Encoding(enum.StrEnum):
    """The values of `default_encoding`. Messages are always pickles here."""

    Bincode = "bincode"
    Json = "json"
    Multipart = "multipart"


_configured: dict[str, Any] = {}


def configure(**settings: Any) -> None:
    """Change settings, for this process and the procs that it spawns afterwards.

    Raises:
        ValueError: Monarch has no such setting.
        NotImplementedError: The value asks for something that actormesh would not do.
    """
    for key, value in settings.items():
        if key not in DEFAULTS:
            raise ValueError(f"invalid configuration key: Monarch has no setting {key!r}")
        if reason := _refusal(key, value):
            raise NotImplementedError(f"{key}={value!r} cannot be honoured: {reason}")
    _configured.update(settings)


def _refusal(key: str, value: object) -> str | None:
    """Return why a setting cannot be honoured, or None if ignoring it changes no result."""
    if key == "default_transport" and str(value).startswith(("tls", "quic", "meta")):
        return "traffic is encrypted by giving the host agents credentials, as jobs do by default"
    if key == "rdma_allow_tcp_fallback" and not value:
        return "buffers fall back on TCP wherever there is nothing faster"
    if key == "mesh_bootstrap_enable_pdeathsig" and not value:
        return "procs always end with the host agent that started them"
    return None


@contextlib.contextmanager
def configured(**settings: Any) -> Iterator[dict[str, Any]]:
    """Change settings within a `with` block, which is given all of them."""
    before = dict(_configured)
    configure(**settings)
    try:
        yield get_global_config()
    finally:
        _configured.clear()
        _configured.update(before)


def get_global_config() -> dict[str, Any]:
    """Return every setting."""
    return DEFAULTS | _configured


def get_runtime_config() -> dict[str, Any]:
    """Return the settings that `configure` has changed."""
    return dict(_configured)


def clear_runtime_config() -> None:
    """Undo every `configure`."""
    _configured.clear()


reset_config_to_defaults = clear_runtime_config


def reload_config_from_env() -> None:
    """Do nothing, since the `HYPERACTOR_*` variables have no effect here."""


def install() -> None:
    """Take over the spawner's settings, and pass this process's on."""
    _configured.update(json.loads(os.environ.pop(_VARIABLE, "{}")))
    hooks.proc_environment.register(
        lambda: {_VARIABLE: json.dumps(_configured, default=str)} if _configured else {}
    )
