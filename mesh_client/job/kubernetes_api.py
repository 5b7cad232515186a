"""Requests to one namespace of a cluster, through the official client."""

import importlib
import json
import os
import random
import time
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from mesh_client.job.polling import notify

Json = dict[str, Any]

_REQUEST_SECONDS = 30
_RETRY_SECONDS = 120.0
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 5.0
_jitter = random.SystemRandom()  # The script's own seeded generator is left alone.
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Refused(RuntimeError):
    """The API server has answered a request with an error that a retry would not cure."""

    def __init__(self, message: str, status: int = 0) -> None:
        # Pickle passes only the message, and then restores `status` as an attribute.
        super().__init__(message)
        self.status = status


class _TryAgain(Exception):
    """A request has failed, and may work after at least `seconds`."""

    def __init__(self, problem: str, seconds: float = 0.0) -> None:
        super().__init__(problem)
        self.seconds = seconds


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
    A request that may work later is repeated for two minutes, and then raises `ConnectionError`.
    That comes at once from a server that has never answered. Any other error is `Refused`.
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
        self._has_answered = False
        self._unreachable = (
            importlib.import_module("urllib3").exceptions.HTTPError,
            kubernetes.client.ApiException,
        )

    def close(self) -> None:
        """Close its connections."""
        self._client.close()

    def create(self, manifest: Json) -> Json | None:
        """Make an object, whose name must be unique, and return it. A misspelt field is an error.

        Returns None if it exists already, which means that the answer to an earlier try was lost.
        """
        resource = manifest["kind"].lower() + "s"
        try:
            return self._request("POST", resource, {"fieldValidation": "Strict"}, manifest)
        except Refused as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return None

    def find(self, resource: str, **query: str) -> list[Json]:
        """Return the objects of a resource, such as "pods", that the query selects."""
        return list(self._request("GET", resource, query)["items"])

    def read(self, path: str, **query: str) -> str:
        """Return a resource that is text, such as a pod's log."""
        return self._text("GET", path, query)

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
        return dict(json.loads(self._text(method, path, query, body)))

    def _text(self, method: str, path: str, query: dict[str, str], body: Json | None = None) -> str:
        deadline, delay, shown = time.monotonic() + _RETRY_SECONDS, _FIRST_DELAY, ""
        while True:
            try:
                return self._try(method, path, query, body)
            except _TryAgain as error:
                # Jobs that have collided over a quota would otherwise collide again.
                pause = max(error.seconds, delay * _jitter.uniform(0.5, 1.0))
                if not self._has_answered or time.monotonic() + pause > deadline:
                    raise ConnectionError(str(error)) from None
                if not shown:
                    notify(shown := f"{error}; trying again")
            time.sleep(pause)
            delay = min(2 * delay, _LONGEST_DELAY)

    def _try(self, method: str, path: str, query: dict[str, str], body: Json | None) -> str:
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
            raise _TryAgain(f"cannot reach Kubernetes at {server}: {error}") from None
        self._has_answered = True
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return str(text)
        message, reason = _read_status(text)
        problem = f"Kubernetes refused {method} {path} in {self._name!r}: {message}"
        is_race = response.status == HTTPStatus.CONFLICT and reason != "AlreadyExists"
        if is_race or response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= 500:
            after = str(response.getheader("Retry-After", "")).strip()
            raise _TryAgain(problem, int(after) if after.isdecimal() else 0)
        raise Refused(problem, response.status)


def _read_status(text: str) -> tuple[str, str]:
    """Return the message and the reason of a Status object. A proxy may send plain text."""
    try:
        status = json.loads(text)
        return str(status["message"]), str(status.get("reason", ""))
    except (ValueError, LookupError, TypeError):
        return text.strip(), ""
