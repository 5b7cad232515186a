"""`Pool` and `PoolEndpoint`: the handles that users hold."""

import hashlib
import itertools
import math
import operator
import uuid
from collections.abc import Sequence
from typing import Any, Self

from mesh_client.calls.actor_ref import ActorRef
from mesh_client.calls.future import Future, Promise, mapped, when_done
from mesh_client.calls.scope import scope_in
from mesh_client.calls.stream import Stream
from mesh_client.meshes.actor_mesh import ActorMesh, actors_of
from mesh_client.pool import requests, streams
from mesh_client.pool.membership import Membership, PoolInfo


class Pool:
    """Replicas of an actor, of which each request goes to one. Each endpoint is an attribute.

    A pool can be sent to any actor, and lasts as long as the proc that made it. It neither starts
    nor stops actors, and a replica's death goes to its owner as any failure does. So spawn the
    procs with a `Restart`, or with an `on_failure` that lets the job go on without them.

    Args:
        actors: A mesh of actors, or a slice of one.
        by: A dimension, or several. The ranks at each index along it are one replica, and are
            called together. By default each actor is a replica.

    Raises:
        TypeError: `actors` is no mesh of actors.
        ValueError: It lacks a dimension of `by`.

    Example:
        procs = hosts.spawn_procs({"dp": 4}, restart=Restart())
        pool = Pool(procs.spawn("generators", Generator), by="dp")
        text = pool.generate.options(retries=1).route(prompt).get()
    """

    def __init__(self, actors: object, by: str | Sequence[str] | None = None) -> None:
        whole = _actors_of(actors)
        dims = None if by is None else (by,) if isinstance(by, str) else tuple(by)
        if unknown := [dim for dim in dims or () if dim not in whole.shape.extent]:
            raise ValueError(f"Pool got by={unknown[0]!r}, but the ranks are {whole.shape.extent}")
        replicas = _split(whole, dims)
        own = Membership.of_new_pool(scope_in(whole.info.job).ctx, replicas)
        self._set_up(PoolInfo(own.address, replicas[0], len(replicas), dims), own)

    def add(self, actors: object) -> Future[None]:
        """Add replicas, which are split along those dimensions of `by` that `actors` has.

        The future finishes when their constructors have returned and every holder of the pool
        uses them. It raises `SupervisionError` if one has failed, and `ValueError` if the pool
        already has one.

        Raises:
            ValueError: They have another number of ranks than the pool's, or lack an endpoint.

        Example:
            pool.add(more_procs.spawn("more", Generator)).get()
        """
        whole, first = self._of_this_job(actors), self._info.first
        replicas = _split(whole, self._info.by)
        if len(replicas[0].shape) != len(first.shape):
            raise ValueError(
                f"the pool's replicas have {len(first.shape)} ranks each, "
                f"but those of {whole.info.name!r} would have {len(replicas[0].shape)}"
            )
        if lacking := sorted(first.info.interface.endpoints - whole.info.interface.endpoints):
            raise ValueError(f"{whole.info.name!r} lacks the pool's endpoint {lacking[0]!r}")
        started = ActorMesh(whole.info, whole.shape).initialized
        added = self._ask("add", replicas)
        return _both(added, started)

    def remove(self, actors: object) -> Future[None]:
        """Take replicas out of the pool, once they have finished their requests. None is stopped.

        When the future finishes, no holder of the pool waits for a request there, or will send one.
        It raises `ValueError`, and nothing changes, unless `actors` are whole replicas of the pool.

        Example:
            pool.remove(generators.slice(dp=3)).get()
        """
        return self._ask("remove", self._of_this_job(actors))

    def replicas(self) -> Future[list[ActorMesh]]:
        """Return a future of a handle to each replica, oldest first. Dead ones are included."""
        balancer = self._here().balancer
        return mapped(
            self._ask("confirm"),
            lambda _: [ActorMesh(each.info, each.shape) for each in balancer.members()],
        )

    def __getattr__(self, name: str) -> "PoolEndpoint":
        if name == "_info":
            raise AttributeError(name)
        interface = self._info.first.info.interface
        if name not in interface.endpoints:
            raise AttributeError(f"{interface.class_name} has no endpoint {name!r}")
        endpoint = self.__dict__[name] = PoolEndpoint(self, requests.Options(name))
        return endpoint

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._info.first.info.interface.endpoints})

    def __getstate__(self) -> PoolInfo:
        if self._membership:
            self._membership.share()
        return self._info

    def __setstate__(self, info: PoolInfo) -> None:
        self._set_up(info, None)

    def __repr__(self) -> str:
        info = self._info.first.info
        return f"Pool({info.name!r}, {info.interface.class_name})"

    def _set_up(self, info: PoolInfo, membership: Membership | None) -> None:
        self._info = info
        self._job = info.first.info.job
        self._membership = membership
        if membership:
            membership.users.add(self)
        for name in _METHODS & info.first.info.interface.endpoints:
            self.__getattr__(name)

    def _here(self) -> Membership:
        known, ctx = self._membership, scope_in(self._job).ctx
        if known is None or known.ctx is not ctx:
            if known:  # Another proc of this process has the very same handle.
                known.share()
            known = self._membership = Membership.of(ctx, self._info, self)
        return known

    def _ask(self, method: str, *args: object) -> Future[None]:
        own = self._here()
        answer = own.balancer.ask(getattr(own.balancer.directory, method), *args)
        when_done(answer, lambda: own)  # Keeps it until then.
        return answer

    def _of_this_job(self, actors: object) -> ActorRef:
        found = _actors_of(actors)
        if found.info.job != self._job:
            raise ValueError(f"the pool is of job {self._job}, and the actors of {found.info.job}")
        return found


_METHODS = frozenset({"add", "remove", "replicas"})


class PoolEndpoint:
    """One endpoint of every replica in a pool. Get it as an attribute of a `Pool`.

    Example:
        reply = pool.chat.options(key=session_id, timeout=30).route(message).get()
    """

    def __init__(self, pool: Pool, options: requests.Options) -> None:
        self._pool = pool
        self._options = options

    def route(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the live replica that has the fewest unfinished requests.

        The future gives its value or, if it has several ranks, their `ValueMesh`. It raises
        `SupervisionError` if the replica dies, or if none is left and none is being replaced.

        Raises:
            TypeError: The arguments do not fit the endpoint, or cannot be pickled.
        """
        return requests.route(self._pool._here(), self._options, args, kwargs)  # noqa: SLF001

    def iter(self, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Run a generator on the replica that `route` picks, and return its items as they come.

        If a replica has several ranks, each item is the `ValueMesh` of one step.

        Raises:
            TypeError: The endpoint does not yield, or the arguments do not fit it.
            SupervisionError: No replica is left, and none is being replaced.

        Example:
            for token in pool.tokens.iter(prompt):  # Or async for.
                print(token, end="")
        """
        return streams.route_stream(self._pool._here(), self._options, args, kwargs)  # noqa: SLF001

    def options(
        self, *, key: object = None, retries: int | None = None, timeout: float | None = None
    ) -> Self:
        """Return this endpoint with other options. Those that are not given stay as they are.

        Args:
            key: Names a session, whose requests all go to one replica for as long as that lives.
                A string, bytes, an integer or a UUID, or a tuple of those.
            retries: How many times a request is sent again after its replica has died, which it
                may have done after running it. An exception of the endpoint is never retried.
            timeout: Seconds for the request and all its retries. It then raises `TimeoutError`.
        """
        options = self._options
        if key is not None:
            text = repr(_plain_key(key)).encode()
            options = options._replace(key=hashlib.blake2b(text, digest_size=16).digest())
        if retries is not None:
            if not isinstance(retries, int) or retries < 0:
                raise ValueError(f"retries must be a whole number from 0, not {retries!r}")
            options = options._replace(retries=retries)
        if timeout is not None:
            if not 0 <= timeout < math.inf:
                raise ValueError(f"timeout must be a finite number of seconds, not {timeout!r}")
            options = options._replace(timeout=timeout)
        return type(self)(self._pool, options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the pool's own method of this name, if the endpoint hides one."""
        name = self._options.endpoint
        if name not in _METHODS:
            raise RuntimeError(f"{name} is an endpoint of a pool; use route or iter on it")
        return getattr(Pool, name)(self._pool, *args, **kwargs)

    def __repr__(self) -> str:
        return f"PoolEndpoint({self._options.endpoint} of {self._pool})"


def _actors_of(actors: object) -> ActorRef:
    if not isinstance(actors, ActorMesh):
        raise TypeError(f"a pool takes a mesh of actors, not {actors!r}")
    return actors_of(actors)


def _split(actors: ActorRef, by: Sequence[str] | None) -> list[ActorRef]:
    extent = actors.shape.extent
    dims = [dim for dim in extent if by is None or dim in by]
    indices = itertools.product(*(range(extent[dim]) for dim in dims))
    shapes = (actors.shape.select(**dict(zip(dims, index, strict=True))) for index in indices)
    return [ActorRef(actors.info, shape) for shape in shapes]


def _plain_key(key: Any) -> object:
    """Return a key as a value whose `repr` is the same in every process, and for equal keys."""
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, bytes):
        return bytes(key)
    if isinstance(key, uuid.UUID):
        return key
    if hasattr(key, "__index__"):
        return int(operator.index(key))
    raise TypeError(f"a key must be a str, bytes, an int or a UUID, or a tuple of those: {key!r}")


def _both(first: Future[None], second: Future[None]) -> Future[None]:
    """Return a future that finishes after both, or as soon as `first` raises."""
    both: Promise[None] = Promise()

    def on_first() -> None:
        if first.exception():
            both.settle(first.get)
        else:
            when_done(second, lambda: both.settle(second.get))

    when_done(first, on_first)
    return both
