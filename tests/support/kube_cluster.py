"""A real kube-apiserver and etcd on loopback, and a stand-in for the kubelet that they lack."""

import base64
import contextlib
import http.client
import http.server
import json
import os
import random
import re
import secrets
import shutil
import socket
import ssl
import subprocess
import threading
import time

import psutil
import pytest

from mesh_server.transport.grpc.certificates import new_credentials
from mesh_server.transport.grpc.credentials import SERVER_NAME
from support import WAIT, eventually


def require_programs():
    """Skip the test where the servers are missing, or in CI fail it."""
    for program in ("etcd", "kube-apiserver"):
        if not shutil.which(program):
            (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(f"{program} is not on PATH")


def own_address():
    """A loopback address that no other test uses, so that fixed ports on it are free."""
    return "127." + ".".join(str(random.SystemRandom().randint(2, 254)) for _ in range(3))


def listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def free_port():
    """One below the range that the kernel hands out, which no wildcard listener has."""
    return next(port for port in range(20000, 30000) if not listens(own_address(), port))


class Cluster:
    """The contexts of `kubeconfig` are "admin", and "guest", who has no rights."""

    def __init__(self, directory):
        self._directory = directory
        self._processes = []
        self._tls = new_credentials()
        self._tokens = {"admin": secrets.token_hex(), "guest": secrets.token_hex()}
        self._host, self._port = own_address(), free_port()
        self.kubeconfig = directory / "kubeconfig"

    def start(self):
        store, peer = (f"http://{own_address()}:{self._port}" for _ in range(2))
        self._launch(
            "etcd",
            [
                "etcd",
                f"--data-dir={self._directory / 'etcd'}",
                f"--listen-client-urls={store}",
                f"--advertise-client-urls={store}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
                "--unsafe-no-fsync",
            ],
        )
        certificate = self._write("tls.crt", self._tls.certificate)
        key = self._write("tls.key", self._tls.key)
        users = "{admin},admin,1,system:masters\n{guest},guest,2\n".format(**self._tokens)
        self._launch(
            "apiserver",
            [
                "kube-apiserver",
                f"--etcd-servers={store}",
                f"--bind-address={self._host}",
                f"--advertise-address={self._host}",
                f"--secure-port={self._port}",
                "--endpoint-reconciler-type=none",
                f"--tls-cert-file={certificate}",
                f"--tls-private-key-file={key}",
                f"--token-auth-file={self._write('tokens.csv', users)}",
                "--authorization-mode=RBAC",
                "--service-account-issuer=test",
                f"--service-account-key-file={certificate}",
                f"--service-account-signing-key-file={key}",
                "--service-cluster-ip-range=10.0.0.0/24",
                # No controller makes each namespace's default account.
                "--disable-admission-plugins=ServiceAccount",
            ],
        )
        self.write_kubeconfig(self.kubeconfig)
        eventually(self._is_ready, 2 * WAIT)

    def close(self):
        for process in reversed(self._processes):
            end(process)

    def write_kubeconfig(self, path, current="admin", namespace="default", server=None):
        cluster = {
            "server": server or f"https://{self._host}:{self._port}",
            "tls-server-name": SERVER_NAME,
            "certificate-authority": str(self._write("ca.crt", self._tls.authority)),
        }
        document = {
            "current-context": current,
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": n, "user": {"token": token}} for n, token in self._tokens.items()],
            "contexts": [
                {"name": n, "context": {"cluster": "test", "user": n, "namespace": namespace}}
                for n in self._tokens
            ],
        }
        path.write_text(json.dumps(document))
        return path

    def request(self, method, path, body=None):
        """Ask the server as its administrator, without the client that is under test."""
        status, text = self.exchange(method, path, body and json.dumps(body))
        if status >= 300:
            raise OSError(f"{method} {path}: {text}")
        return text

    def exchange(self, method, path, body):
        """Return the status and the text of the answer to one request."""
        context = ssl.create_default_context(cadata=self._tls.authority)
        context.check_hostname = False
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {self._tokens['admin']}",
            "Content-Type": f"application/{kind}",
        }
        link = http.client.HTTPSConnection(self._host, self._port, context=context, timeout=WAIT)
        with contextlib.closing(link):
            link.request(method, path, body, headers)
            response = link.getresponse()
            return response.status, response.read().decode()

    def new_namespace(self):
        name = f"test-{secrets.token_hex(4)}"
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return Kubelet(self, name, self._directory / name)

    def _is_ready(self):
        for process in self._processes:
            logs = (path.read_text()[-2000:] for path in self._directory.glob("*.log"))
            assert process.poll() is None, "\n".join(logs)
        with contextlib.suppress(OSError):
            return self.request("GET", "/readyz")

    def _write(self, name, text):
        (self._directory / name).write_text(text)
        return self._directory / name

    def _launch(self, name, command):
        with (self._directory / f"{name}.log").open("wb") as log:
            self._processes.append(
                subprocess.Popen(command, stdout=log, stderr=log, env={"PATH": os.environ["PATH"]})
            )


class Gateway(http.server.ThreadingHTTPServer):
    """Passes requests on to a cluster, but for the first ones that create each resource.

    `faults` lists what happens to those: "lost" drops the answer, and a tuple of status, reason
    and Retry-After is answered in place of the cluster.
    """

    def __init__(self, cluster, faults):
        super().__init__(("127.0.0.1", 0), _GatewayHandler)
        self.cluster = cluster
        self.faults = faults
        self.posts = {resource: [] for resource in faults}
        """When each request to create a resource came."""
        self._thread = threading.Thread(target=self.serve_forever, args=[0.05])
        self._thread.start()

    def close(self):
        self.shutdown()
        self._thread.join()
        self.server_close()


class _GatewayHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, fault = self.rfile.read(int(self.headers.get("Content-Length", 0))), None
        resource = self.path.partition("?")[0].rpartition("/")[2]
        if self.command == "POST" and resource in self.server.faults:
            self.server.posts[resource].append(time.monotonic())
            fault = (self.server.faults[resource] or [None]).pop(0)
        if isinstance(fault, tuple):
            status, reason, after = fault
            text = json.dumps({"kind": "Status", "reason": reason, "message": "not now"})
        else:
            (status, text), after = self.server.cluster.exchange(self.command, self.path, body), 0
        if fault != "lost":
            self.send_response(status)
            if after:
                self.send_header("Retry-After", str(after))
            self.end_headers()
            self.wfile.write(text.encode())

    do_GET = do_DELETE = do_POST

    def log_message(self, *arguments):
        pass


class Kubelet:
    """Runs the pods of one namespace as processes, and reports their status."""

    def __init__(self, cluster, namespace, directory):
        self.namespace = namespace
        self.processes = {}
        self._cluster = cluster
        self._directory = directory

    def request(self, method, path, body=None):
        path = f"/api/v1/namespaces/{self.namespace}/{path}"
        return json.loads(self._cluster.request(method, path, body))

    def list(self, resource):
        return self.request("GET", resource)["items"]

    def everything(self):
        return [each for kind in ("pods", "secrets", "services") for each in self.list(kind)]

    def wait_for_pods(self, count):
        return eventually(lambda: len(pods := self.list("pods")) == count and pods)

    def report(self, pod, **status):
        self.request("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status})

    def report_container(self, pod, phase, **states):
        container = {"name": "host", "image": "x", "imageID": "", "ready": False, **states}
        self.report(pod, phase=phase, containerStatuses=[container])

    def run(self, *pods):
        """Start each pod's command, and report it as ready once its startup probe would pass."""
        for pod, address in [(pod, self._start(pod)) for pod in pods]:
            port = pod["spec"]["containers"][0]["startupProbe"]["tcpSocket"]["port"]
            process = self.processes[pod["metadata"]["name"]]
            eventually(lambda a=address, p=port, it=process: it.poll() is not None or listens(a, p))
            assert process.poll() is None
            ready = [{"type": "Ready", "status": "True"}]
            self.report(pod, phase="Running", podIP=address, conditions=ready)

    def close(self):
        for process in self.processes.values():
            end(process)

    def _start(self, pod):
        """The pod's own address stands for `*`, and a directory for the Secret's mount point."""
        name, address = pod["metadata"]["name"], own_address()
        (container,) = pod["spec"]["containers"]
        root = self._directory / name
        mounts = self._mount_secrets(pod, root)
        env = {"HOSTNAME": name}
        for each in container.get("env", ()):
            env[each["name"]] = _expand(each.get("value", ""), env)
        words = [_expand(word, env) for word in container["command"]]
        command = [mounts.get(word, re.sub(r"^\*:", f"{address}:", word)) for word in words]
        self.processes[name] = subprocess.Popen(
            command, cwd=root, env=os.environ | env, stdout=subprocess.DEVNULL
        )
        return address

    def _mount_secrets(self, pod, root):
        volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
        mounts = {}
        for mount in pod["spec"]["containers"][0]["volumeMounts"]:
            if source := volumes[mount["name"]].get("secret"):
                directory = root / mount["mountPath"].lstrip("/")
                directory.mkdir(parents=True)
                secret = self.request("GET", f"secrets/{source['secretName']}")
                for name, data in secret["data"].items():
                    (directory / name).write_bytes(base64.b64decode(data))
                mounts[mount["mountPath"]] = str(directory)
        return mounts


def end(process):
    """Kill a process and its descendants, as the end of a container does."""
    if process.poll() is None:
        for each in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.kill()
    process.wait()


def _expand(text, env):
    def value(match):
        return "$" if match[0] == "$$" else env.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", value, text)
