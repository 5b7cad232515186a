"""The job whose hosts are pods."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mesh_client.job import kubernetes_pods as pods
from mesh_client.job import repair
from mesh_client.job.base import JobTrait
from mesh_client.job.checks import checked_port, unless_zero
from mesh_client.job.kubernetes_api import Json, Location, Namespace, Refused
from mesh_client.job.kubernetes_manifests import JOB_LABEL, Manifests
from mesh_client.job.polling import Poller, await_verdict
from mesh_server.model.address import Address
from mesh_server.model.limits import LEASE_SECONDS


class KubernetesJob(JobTrait):
    """A job that runs a Kubernetes pod for each host. The script must reach the pods' IPs.

    Args:
        meshes: The number of hosts in each host mesh, by the mesh's name.
        image: The container image. Its `python` must have actormesh.
        namespace: The namespace of the pods. The default is kubectl's.
        resources: Each pod's requests and limits, such as `{"nvidia.com/gpu": 8}`.
        env: Environment variables for each pod.
        labels: Labels for every object of the job.
        pod_spec: Merged into every pod's spec, whose container is named "host".
        mesh_specs: Specs by mesh name, merged into that mesh's pods after `pod_spec`.
        python: The interpreter in the image.
        port: The port that the host agents listen on.
        bulk_port: Their second port, for large messages and buffers, or 0 for a free one.
        kubeconfig: The cluster's configuration file. The default is kubectl's.
        context: A context in that file. The default is its current one.
        lease: Seconds that a host may be silent before it counts as lost.
        spares: How many more pods to keep ready, to take the place of any that is lost.
            Meshes whose `mesh_specs` differ have that many each.

    Example:
        hosts = KubernetesJob({"trainers": 2}, image="me/train:1").state().trainers
    """

    kind = "kubernetes"
    _has_scheduler = True
    _shares_directory = False

    def __init__(
        self,
        meshes: Mapping[str, int],
        *,
        image: str,
        namespace: str | None = None,
        resources: Mapping[str, str | int | float] | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        pod_spec: Mapping[str, Any] | None = None,
        mesh_specs: Mapping[str, Mapping[str, Any]] | None = None,
        python: str = "python",
        port: int = 7777,
        bulk_port: int = 0,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        lease: float = LEASE_SECONDS,
        spares: int = 0,
    ) -> None:
        super().__init__(meshes, lease=lease, spares=spares)
        self._manifests = Manifests(
            image=_text("image", image),
            python=_text("python", python),
            port=checked_port(port, lowest=1),
            bulk_port=checked_port(bulk_port, lowest=0, name="bulk_port"),
            resources=_table("resources", resources, (str, int, float), "an amount"),
            env=_table("env", env, str, "a string"),
            labels=_table("labels", labels, str, "a string"),
            pod_spec=_table("pod_spec", pod_spec, object, "JSON"),
            mesh_specs=_table("mesh_specs", mesh_specs, Mapping, "a mapping"),
        )
        if unknown := self._manifests.mesh_specs.keys() - self._sizes.keys():
            raise ValueError(
                f"mesh_specs names {sorted(unknown)}, but the meshes are {list(self._sizes)}"
            )
        if isinstance(kubeconfig, os.PathLike):
            kubeconfig = os.fspath(kubeconfig)
        wanted = {"kubeconfig": kubeconfig, "context": context, "namespace": namespace}
        self._location_args = {
            key: None if v is None else _text(key, v) for key, v in wanted.items()
        }

    def _spec(self) -> Json:
        manifests = dataclasses.asdict(self._manifests)
        manifests |= unless_zero(bulk_port=manifests.pop("bulk_port"), spares=self._spares)
        return {"meshes": self._sizes, **manifests, **self._location_args, "lease": self._lease}

    def _create(self) -> Json:
        location, name = Location.find(**self._location_args), f"mesh-{os.urandom(5).hex()}"
        with contextlib.closing(Namespace(location)) as namespace:
            try:
                while not (service := namespace.create(self._manifests.service(name))):
                    namespace.delete(f"services/{name}")  # Its uid is needed, and was not seen.
                namespace.create(self._manifests.secret(service, self._credentials))
                for pod, mesh in self._hosts(name, {}).items():
                    namespace.create(self._manifests.pod(service, pod, mesh))
            except BaseException as error:
                try:
                    _delete(namespace, name)
                except (ConnectionError, Refused) as second:
                    error.add_note(f"Objects labelled {JOB_LABEL}={name} may be left: {second}")
                raise
        # The location is saved, so that a change of kubectl's context does not lose the job.
        return {"name": name, "place": dataclasses.asdict(location)}

    def _is_running(self) -> bool:
        with self._namespace() as namespace:
            found = self._pods(namespace)
        alive = [pod is not None and not pods.has_ended(pod) for pod in found.values()]
        return any(alive) if self._mesh_addresses else all(alive)

    def _addresses(self) -> list[str]:
        poller = Poller(growth=1.5, longest=2.0, restart_on_progress=True)
        with self._namespace() as namespace:
            while True:
                try:
                    found = _require_viable(self._pods(namespace))
                    if all(map(pods.is_ready, found)):
                        return list(map(self._address_of, found))
                    poller.wait(_progress(namespace, found))
                except ConnectionError as error:
                    poller.wait(str(error))

    def _lost_positions(self) -> list[int]:
        with self._namespace() as namespace:
            found = list(self._pods(namespace).values())
        live = {
            position: self._address_of(pod)
            for position, pod in enumerate(found)
            if pod and "podIP" in pod["status"] and not pods.has_ended(pod)
        }
        for index in repair.silent_positions(list(live.values()), self._credentials)[::-1]:
            del live[list(live)[index]]  # Kubernetes takes minutes to give up on a dead node.
        return [position for position in range(len(found)) if position not in live]

    def _replace_host(self, position: int) -> str:
        """Start a pod with a new name, since one on a dead node may never finish being deleted.

        A pod that is still pending at the deadline is left, for the next call to wait for.
        """
        job, replaced = self._record["name"], self._record.setdefault("replaced", {})
        old, mesh = list(self._hosts(job, replaced).items())[position]
        count = replaced.get(str(position), 0) + 1
        name = _pod_name(job, position, count)
        poller = Poller(growth=1.5, longest=2.0, restart_on_progress=True)
        deadline = time.monotonic() + repair.REPLACE_SECONDS
        with self._namespace() as namespace:
            service = self._service(namespace)
            namespace.delete("pods", fieldSelector=f"metadata.name={old}")
            namespace.create(self._manifests.pod(service, name, mesh))
            while True:
                pod = next(
                    iter(namespace.find("pods", fieldSelector=f"metadata.name={name}")), None
                )
                if pod is None or pods.failure(pod) or pods.is_ready(pod):
                    replaced[str(position)] = count
                    return self._address_of(*_require_viable({name: pod}))
                waiting = f"the pod {name} is not ready: {pods.pending_reason(pod)}"
                if time.monotonic() > deadline:
                    raise RuntimeError(waiting)
                poller.wait(waiting)

    def _service(self, namespace: Namespace) -> Json:
        """Return the service's name and uid from a pod, which needs no right to read services."""
        for pod in filter(None, self._pods(namespace).values()):
            return {"metadata": pod["metadata"]["ownerReferences"][0]}
        raise RuntimeError(f"the job {self._record['name']} has no pod left")

    def _address_of(self, pod: Json) -> str:
        return str(Address(pod["status"]["podIP"], self._manifests.port))

    def _explain(self, positions: Sequence[int]) -> list[str]:
        with self._namespace() as namespace:

            def ask() -> list[str]:
                found = self._pods(namespace)
                return [_ending(namespace, *list(found.items())[at]) for at in positions]

            return await_verdict(ask, all)

    def _spare_groups(self) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self._sizes:
            spec = json.dumps(self._manifests.mesh_specs.get(name, {}), sort_keys=True)
            groups.setdefault(spec, []).append(name)
        return list(groups.values())

    def _kill(self) -> None:
        with self._namespace() as namespace:
            _delete(namespace, self._record["name"])

    def _namespace(self) -> contextlib.closing[Namespace]:
        return contextlib.closing(Namespace(Location(**self._record["place"])))

    def _hosts(self, job: str, replaced: Mapping[str, int]) -> dict[str, str]:
        """The mesh of each pod, by the pod's name. A mesh's own name need not be fit for DNS."""
        meshes = [mesh for mesh, size in self._sizes.items() for _ in range(size)]
        meshes += [group[0] for group in self._spare_groups() for _ in range(self._spares)]
        return {
            _pod_name(job, at, replaced.get(str(at), 0)): mesh for at, mesh in enumerate(meshes)
        }

    def _pods(self, namespace: Namespace) -> dict[str, Json | None]:
        """Each host's pod by name, in the order of the hosts. None is one that is gone."""
        job = self._record["name"]
        found = namespace.find("pods", labelSelector=f"{JOB_LABEL}={job}")
        by_name = {pod["metadata"]["name"]: pod for pod in found}
        return {
            name: by_name.get(name) for name in self._hosts(job, self._record.get("replaced", {}))
        }


def _pod_name(job: str, position: int, replacements: int) -> str:
    return f"{job}-{position}-{replacements}" if replacements else f"{job}-{position}"


def _require_viable(found: Mapping[str, Json | None]) -> list[Json]:
    """Return the pods, or raise `RuntimeError` if one of them will never be ready."""
    for name, pod in found.items():
        if reason := "it was deleted" if pod is None else pods.failure(pod):
            raise RuntimeError(f"the pod {name} has failed: {reason}")
    return [pod for pod in found.values() if pod is not None]


def _ending(namespace: Namespace, name: str, pod: Json | None) -> str:
    """Say why a pod's host agent has ended, or return "" if Kubernetes does not know that yet."""
    if pod is not None:
        return f"its pod {name} has failed: {reason}" if (reason := pods.ending(pod)) else ""
    events = []
    with contextlib.suppress(Refused):  # Only its events outlast a pod.
        events = namespace.find("events", fieldSelector=f"involvedObject.name={name}")
    return "; ".join([f"its pod {name} was deleted", *pods.removals(events)])


def _progress(namespace: Namespace, found: list[Json]) -> str:
    """Say how many pods are ready, and what holds back the first of the others."""
    late = [pod for pod in found if not pods.is_ready(pod)]
    pod = max(late, key=lambda each: pods.pending_reason(each) != "Pending")
    metadata, reason = pod["metadata"], pods.pending_reason(pod)
    # A volume that cannot be mounted shows only in events, which the user may not be let to read.
    with contextlib.suppress(Refused):
        selector = f"involvedObject.uid={metadata['uid']},type=Warning"
        if events := namespace.find("events", fieldSelector=selector):
            latest = max(events, key=lambda each: each.get("lastTimestamp") or "")
            if latest.get("message", "").strip() not in reason:
                reason += f" ({pods.describe(latest)})"
    ready = f"{len(found) - len(late)} of {len(found)} pods are ready"
    return f"{ready}; waiting for {metadata['name']}: {reason}"


def _delete(namespace: Namespace, job: str) -> None:
    """Delete a job's objects. The service is deleted even after an error, as it owns the rest."""
    with contextlib.ExitStack() as stack:
        stack.callback(namespace.delete, f"services/{job}")
        stack.callback(namespace.delete, f"secrets/{job}")
        namespace.delete("pods", labelSelector=f"{JOB_LABEL}={job}")


def _text(name: str, value: object) -> str:
    if not (isinstance(value, str) and value):
        raise TypeError(f"{name} must be a string that is not empty, not {value!r}")
    return value


def _table(name: str, table: object, types: type | tuple[type, ...], described: str) -> Json:
    """Return a copy of a mapping, as it will be when it is read back from the saved job."""
    if table is None:
        return {}
    if not isinstance(table, Mapping):
        raise TypeError(f"{name} must be a mapping, not {table!r}")
    for key, value in table.items():
        if not isinstance(value, types):
            raise TypeError(f"{name}[{key!r}] must be {described}, not {value!r}")
    try:
        return dict(json.loads(json.dumps(dict(table), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold only what JSON can: {error}") from None
