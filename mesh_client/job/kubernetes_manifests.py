"""The objects that make up a job on Kubernetes, as data."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mesh_client.job.kubernetes_api import Json
from mesh_server.transport.grpc.credentials import FILE_NAME, Credentials

JOB_LABEL = "actormesh/job"
MESH_ANNOTATION = "actormesh/mesh"

_CREDENTIALS = "/var/run/secrets/actormesh"
_START_SECONDS = 600


@dataclass(frozen=True)
class Manifests:
    """Builds a job's service, secret and pods. The fields are arguments of `KubernetesJob`."""

    image: str
    python: str
    port: int
    bulk_port: int
    resources: Json
    env: Json
    labels: Json
    pod_spec: Json
    mesh_specs: Json

    def service(self, job: str) -> Json:
        """Return the headless service, which owns the job's other objects."""
        spec = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {JOB_LABEL: job},
            "ports": [{"name": "mesh", "port": self.port}],
        }
        return self._object("Service", job, {"name": job}) | {"spec": spec}

    def secret(self, service: Json, credentials: Credentials) -> Json:
        """Return the Secret. `service` is as the server has returned it."""
        job = service["metadata"]["name"]
        data = {FILE_NAME: base64.b64encode(credentials.to_json().encode()).decode()}
        metadata = {"name": job, "ownerReferences": [_reference(service)]}
        return self._object("Secret", job, metadata) | {"immutable": True, "data": data}

    def pod(self, service: Json, name: str, mesh: str) -> Json:
        """Return the pod of one host of `mesh`."""
        job = service["metadata"]["name"]
        metadata = {
            "name": name,
            "annotations": {MESH_ANNOTATION: mesh},
            "ownerReferences": [_reference(service)],
        }
        spec = {
            "hostname": name,
            "subdomain": job,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "containers": [self._container()],
            "volumes": [
                {"name": "mesh-credentials", "secret": {"secretName": job}},
                # A container's own /dev/shm is too small for NCCL and for torch's data loaders.
                {"name": "mesh-shm", "emptyDir": {"medium": "Memory"}},
            ],
        }
        spec = merged_spec(merged_spec(spec, self.pod_spec), self.mesh_specs.get(mesh, {}))
        return self._object("Pod", job, metadata) | {"spec": spec}

    def _container(self) -> Json:
        agent = ["host", "--listen", f"*:{self.port}", "--credentials", _CREDENTIALS]
        ports = [{"name": "mesh", "containerPort": self.port}]
        if self.bulk_port:
            agent += ["--bulk-port", str(self.bulk_port)]
            ports.append({"name": "mesh-bulk", "containerPort": self.bulk_port})
        amounts = {name: str(amount) for name, amount in self.resources.items()}
        return {
            "name": "host",
            "image": self.image,
            "command": [_literal(self.python), "-m", "mesh_client.cli", *agent],
            "env": [{"name": name, "value": _literal(text)} for name, text in self.env.items()],
            "resources": {"requests": amounts, "limits": amounts},
            "ports": ports,
            "startupProbe": {
                "tcpSocket": {"port": self.port},
                "periodSeconds": 1,
                "failureThreshold": _START_SECONDS,
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": "mesh-credentials", "mountPath": _CREDENTIALS, "readOnly": True},
                {"name": "mesh-shm", "mountPath": "/dev/shm"},
            ],
        }

    def _object(self, kind: str, job: str, metadata: Json) -> Json:
        labels = {**self.labels, JOB_LABEL: job}
        return {"apiVersion": "v1", "kind": kind, "metadata": {**metadata, "labels": labels}}


def merged_spec(original: Any, changes: Any) -> Any:
    """Merge objects by key and lists of named objects by name. None removes a key."""
    if isinstance(original, Mapping) and isinstance(changes, Mapping):
        merged = {key: merged_spec(original.get(key), value) for key, value in changes.items()}
        return {key: value for key, value in {**original, **merged}.items() if value is not None}
    if not (_is_named(original) and _is_named(changes)):
        return changes
    # One volume may be mounted twice, so a name that the changes repeat is kept each time.
    items = list(original)
    unchanged = {item["name"]: index for index, item in enumerate(original)}
    for item in changes:
        if (index := unchanged.pop(item["name"], None)) is None:
            items.append(item)
        else:
            items[index] = merged_spec(items[index], item)
    return items


def _is_named(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, Mapping) and isinstance(item.get("name"), str) for item in items
    )


def _literal(text: str) -> str:
    """Escape `$`, since the kubelet expands `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def _reference(service: Json) -> Json:
    metadata = service["metadata"]
    return {"apiVersion": "v1", "kind": "Service", "name": metadata["name"], "uid": metadata["uid"]}
