"""Knocks at one of the run's own agents, knowing all about the job but its token."""

import contextlib
import pickle
import socket

import grpc

from chaos.plan import BULK_PORT
from mesh_api.v1.bulk_pb2 import BulkHello
from mesh_api.v1.common_pb2 import ProcId, Receipt, Shape
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, Batch, DeliverRequest, Frame
from mesh_api.v1.endpoints_pb2_grpc import EndpointsStub
from mesh_server.host.network.bulk import handshake
from mesh_server.model.address import Address
from mesh_server.transport.grpc import tcp
from mesh_server.transport.grpc.credentials import access_to

_SECONDS = 1.0
_NOBODY = 60_000  # An id that no host or mesh of the job has.


class _Telltale:
    def __init__(self, history):
        self._history = history

    def __reduce__(self):
        return self._history.record, ("unpickled",)


def intrude(history, address, credentials, whereabouts):
    """Send a pickle that records its own opening: bare, and in calls that lack only the token.

    Then try the bulk port with a wrong token. Return whether the agent was reached.
    """
    address, payload = Address.parse(address), pickle.dumps(_Telltale(history))
    for port in (address.port, BULK_PORT):
        place = address.host, port
        with contextlib.suppress(OSError), socket.create_connection(place, _SECONDS) as connection:
            connection.sendall(payload)
    access, answers = access_to(address, credentials), []
    for token in ("", access.token[::-1]):
        access.token = token
        answers.append(_deliver(access, payload, *whereabouts))
    if is_reached := {"OK", "UNAUTHENTICATED"}.issuperset(answers):
        history.record("intruded", answers=answers)
        job, host, *_ = whereabouts
        hello = BulkHello(token=access.token, job=job, host=host, dialler=_NOBODY)
        with contextlib.suppress(OSError):
            handshake.dial(address._replace(port=BULK_PORT), access.authority, hello).close()
            history.record("admitted", host=host)
    return is_reached


def _deliver(access, payload, job, host, proc, actor_mesh):
    frame = Frame(
        kind=FRAME_KIND_CALL,
        endpoint="note",
        payload=payload,
        proc_mesh=proc.mesh,
        generation=proc.generation,
        ranks=Shape(offset=proc.rank),
        actor_mesh=actor_mesh,
        sequence=1,
        call_id=1,
        source=ProcId(mesh=_NOBODY),
        source_host=host,  # A host would wait for ever to deliver the reply to one that is unknown.
    )
    request = DeliverRequest(
        batch=Batch(frames=[frame.SerializeToString()]), receipt=Receipt(number=1)
    )
    facts = tcp.metadata(access, job=job, host=host, from_=_NOBODY)
    with tcp.blocking_channel(access) as channel:
        call = EndpointsStub(channel).Deliver(iter([request]), _SECONDS, facts)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        return call.code().name
