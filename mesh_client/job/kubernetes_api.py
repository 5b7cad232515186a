"""Requests to one namespace of a cluster, through the official client."""

import importlib
import json
import os
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from types import ModuleType
from typing import Any, Self

Json = dict[str, Any]

_REQUEST_SECONDS = 30
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Refused(RuntimeError):
    """The API server has answered a request with an error that a retry would not cure."""

    def __init__(self, message: str, status: int = 0) -> None:
        # Pickle passes only the message, and then restores `status` as an attribute.
        super().__init__(message)
        self.status = status


def _kubernetes() -> ModuleType:
    try:
        return importlib.import_module("kubernetes")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"KubernetesJob needs the official client ({error}): "
            "pip install 'actormesh[kubernetes]'",
            name=error.name,
        ) from None


@dataclass(frozen=True)
class Location:
    """A namespace of a cluster. With no `kubeconfig`, the cluster is the one this process is in."""

    kubeconfig: str | None
    context: str | None
    namespace: str

    @classmethod
    def find(cls, kubeconfig: str | None, context: str | None, namespace: str | None) -> Self:
        """Fill in what is None as kubectl would. A file or context that is named must exist."""
        config = _kubernetes().config
        paths = kubeconfig or os.environ.get("KUBECONFIG")
        if not paths:
            paths = os.path.expanduser("~/.kube/config")
            if not (context or os.path.exists(paths)) and "KUBERNETES_SERVICE_HOST" in os.environ:
                return cls(None, None, namespace or _OWN_NAMESPACE.read_text().strip())
        paths = os.pathsep.join(
            os.path.abspath(os.path.expanduser(each)) for each in paths.split(os.pathsep) if each
        )
        try:
            if (merged := config.kube_config.KubeConfigMerger(paths).config) is None:
                raise FileNotFoundError("there is no such file")
            chosen = config.kube_config.KubeConfigLoader(merged, context).current_context
        except Exception as error:  # The client lets through whatever a damaged file causes.
            raise ValueError(f"cannot use the kubeconfig {paths}: {error}") from None
        namespace = namespace or chosen["context"].get("namespace") or "default"
        return cls(paths, chosen["name"], namespace)


class Namespace:
    """A client for one namespace, which sends and returns plain JSON.

    The official client's model classes are not used: they import slowly and drop unknown keys.
    A request raises `ConnectionError` if it may work later, and otherwise `Refused`.
    """

    def __init__(self, location: Location) -> None:
        kubernetes = _kubernetes()
        settings = kubernetes.client.Configuration()
        settings.retries = False
        try:
            if location.kubeconfig is None:
                kubernetes.config.load_incluster_config(settings)
            else:
                kubernetes.config.load_kube_config(location.kubeconfig, location.context, settings)
        except kubernetes.config.ConfigException as error:
            source = location.kubeconfig or "of this pod"
            raise ValueError(f"cannot use the kubeconfig {source}: {error}") from None
        self._client = kubernetes.client.ApiClient(settings)
        self._name = location.namespace
        self._unreachable = (
            importlib.import_module("urllib3").exceptions.HTTPError,
            kubernetes.client.ApiException,
        )

    def close(self) -> None:
        """Close its connections."""
        self._client.close()

    def create(self, manifest: Json) -> Json:
        """Make an object and return it. A misspelt field is an error."""
        resource = manifest["kind"].lower() + "s"
        return self._request("POST", resource, {"fieldValidation": "Strict"}, manifest)

    def find(self, resource: str, **query: str) -> list[Json]:
        """Return the objects of a resource, such as "pods", that the query selects."""
        return list(self._request("GET", resource, query)["items"])

    def delete(self, path: str, **query: str) -> None:
        """Delete an object, or those that the query selects, unless they are gone."""
        try:
            self._request("DELETE", path, query)
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def _request(
        self, method: str, path: str, query: dict[str, str], body: Json | None = None
    ) -> Json:
        request = self._client.param_serialize(
            method,
            "/api/v1/namespaces/{namespace}/" + path,
            path_params={"namespace": self._name},
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = self._client.call_api(*request, _request_timeout=_REQUEST_SECONDS)
            text = response.read().decode(errors="replace")
        except self._unreachable as error:
            server = self._client.configuration.host
            raise ConnectionError(f"cannot reach Kubernetes at {server}: {error}") from None
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return dict(json.loads(text))
        problem = f"Kubernetes refused {method} {path} in {self._name!r}: {_message(text)}"
        if response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= 500:
            raise ConnectionError(problem)
        raise Refused(problem, response.status)


def _message(text: str) -> str:
    """Return the message of a Status object, or else the whole text, as a proxy may send it."""
    try:
        return str(json.loads(text)["message"])
    except (ValueError, LookupError, TypeError):
        return text.strip()
