"""The ways in which a request to a server can fail, beside a plain `ValueError`."""


class RefusedError(RuntimeError):
    """The request came too late, as its mesh or owner is ending, or there is no room for it."""


class NotFoundError(LookupError):
    """The request names something that the job does not have."""


class UnreachableError(ConnectionError):
    """A server did not answer, or went away."""
