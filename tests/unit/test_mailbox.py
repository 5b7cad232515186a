"""A mailbox whose sender goes away between a rank's own arguments and their call."""

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, FRAME_KIND_ITEM, Frame
from mesh_server.agent.mailboxes import Mailboxes
from mesh_server.agent.peers import Peer
from mesh_server.model.ids import ProcId

SENDER = ProcId(3, 0, 0)


def take_after(forget):
    mailboxes, peer = Mailboxes(0), Peer(SENDER, link=object())
    mailboxes.on_message(peer, Frame(kind=FRAME_KIND_ITEM, actor_mesh=1, sequence=1), None)
    forget(mailboxes)
    call = Frame(kind=FRAME_KIND_CALL, actor_mesh=1, sequence=1, has_item=True)
    mailboxes.on_message(peer, call, None)
    return mailboxes.by_mesh[1].take()


def test_the_end_of_the_senders_other_link_loses_no_argument():
    assert take_after(lambda mailboxes: mailboxes.forget_sender(SENDER, object())).item


def test_a_call_never_runs_without_its_own_arguments():
    assert take_after(lambda mailboxes: mailboxes.forget_sender(SENDER)) is None
