"""The ways in which a request to a server can fail, beside a plain `ValueError`."""


class RefusedError(RuntimeError):
    """The request came too late, as its mesh or owner is ending, or there is no room for it."""


class NotFoundError(LookupError):
    """The request names something that the job does not have."""


class UnreachableError(ConnectionError):
    """A server did not answer, or went away."""


class ProtocolError(ValueError):
    """A peer sent bytes that no correct peer would send. It ends the link to that peer.

    Raise it only from a check of what arrived. Any other exception on the way is a bug of ours.
    """
