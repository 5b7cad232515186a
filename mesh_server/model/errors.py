"""The ways in which a request to a server can fail, beside a plain `ValueError`."""


class RefusedError(RuntimeError):
    """The request came too late: the mesh or its owner is stopping, or has ended."""


class NotFoundError(LookupError):
    """The request names something that the job does not have."""


class UnreachableError(ConnectionError):
    """A server did not answer, or went away."""
