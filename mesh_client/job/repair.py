"""Finds the hosts that a running job has lost, and has them replaced."""

import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TypeVar

from mesh_client.job.polling import notify
from mesh_server.model.address import Address
from mesh_server.transport.grpc.credentials import SERVER_NAME, Credentials

Item = TypeVar("Item")
Result = TypeVar("Result")

DIAL_SECONDS = 20
REPLACE_SECONDS = 120.0
"""How long a scheduler is given to start a new host."""

_DIALS_AT_ONCE = 64
_STARTS_AT_ONCE = 8


def is_listening(address: str, credentials: Credentials) -> bool:
    """Whether a server with a job's certificate listens at `address`.

    Raises:
        ConnectionError: Its machine is silent, or cannot be reached.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=credentials.authority)
    context.set_alpn_protocols(["h2"])
    parsed = Address.parse(address)
    try:
        with (
            socket.create_connection((parsed.host, parsed.port), DIAL_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=SERVER_NAME),
        ):
            return True
    except (ConnectionError, ssl.SSLError):
        return False
    except OSError as error:
        raise ConnectionError(
            f"cannot reach the agent at {address}: {error}; "
            "this machine must reach that port directly"
        ) from None


def is_alive(address: str, credentials: Credentials) -> bool:
    """Like `is_listening`, but False for a machine that cannot be reached."""
    try:
        return is_listening(address, credentials)
    except ConnectionError:
        return False


def probe(addresses: Sequence[str], credentials: Credentials) -> list[bool]:
    """Return whether each host agent answers.

    Raises:
        ConnectionError: None answers, and the fault may lie with this machine's network.
    """
    dials = _in_parallel(
        lambda address: is_listening(address, credentials), addresses, _DIALS_AT_ONCE
    )
    answers = [not dial.exception() and dial.result() for dial in dials]
    return answers if any(answers) else [dial.result() for dial in dials]


def silent_positions(addresses: Sequence[str], credentials: Credentials) -> list[int]:
    """Return the hosts that do not answer while others do. Raises as `probe` does."""
    answers = probe(addresses, credentials)
    return [position for position, answer in enumerate(answers) if not answer and any(answers)]


def replace_all(
    lost: Mapping[int, str], replace: Callable[[int], str | None]
) -> Iterator[tuple[int, str]]:
    """Yield the position and new address of each host that can be replaced. Tell the user of all.

    Args:
        lost: What to call each lost host, by its position.
        replace: Is given a position. It returns the new address, or else None or raises.
    """
    for name in lost.values():
        notify(f"{name} was lost; replacing it")
    for position, attempt in zip(
        lost, _in_parallel(replace, list(lost), _STARTS_AT_ONCE), strict=True
    ):
        try:
            address, reason = attempt.result(), "there is no machine for it"
        except (OSError, RuntimeError) as error:
            address, reason = None, str(error)
        if address:
            yield position, address
        else:
            notify(f"{lost[position]} was not replaced, and healthy() leaves it out: {reason}")


def _in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], at_once: int
) -> list[Future[Result]]:
    """Map `function` on daemon threads. An executor's would make Ctrl-C wait for a dead host."""
    futures: list[Future[Result]] = [Future() for _ in items]

    def work(first: int) -> None:
        for item, future in zip(items[first::at_once], futures[first::at_once], strict=True):
            try:
                future.set_result(function(item))
            except Exception as error:
                future.set_exception(error)

    for first in range(min(at_once, len(items))):
        threading.Thread(target=work, args=[first], name="mesh-repair", daemon=True).start()
    return futures
