"""An OTLP receiver on loopback, for gRPC and for HTTP, built on the protocol's own services."""

import concurrent.futures
import contextlib
import http.server
import threading

import grpc
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

_SERVICES = {
    "traces": (
        trace_service_pb2.ExportTraceServiceRequest,
        trace_service_pb2.ExportTraceServiceResponse,
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server,
    ),
    "metrics": (
        metrics_service_pb2.ExportMetricsServiceRequest,
        metrics_service_pb2.ExportMetricsServiceResponse,
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server,
    ),
    "logs": (
        logs_service_pb2.ExportLogsServiceRequest,
        logs_service_pb2.ExportLogsServiceResponse,
        logs_service_pb2_grpc.add_LogsServiceServicer_to_server,
    ),
}


def labels(item):
    values = {each.key: each.value for each in item.attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values.items()}


class Receiver:
    def __init__(self):
        self.requests = {signal: [] for signal in _SERVICES}
        self.env = {}

    def spans(self, name=None):
        resources = [each for request in self.requests["traces"] for each in request.resource_spans]
        spans = [span for each in resources for scope in each.scope_spans for span in scope.spans]
        return [span for span in spans if name in (None, span.name)]

    def logs(self):
        resources = [each for request in self.requests["logs"] for each in request.resource_logs]
        return [log for each in resources for scope in each.scope_logs for log in scope.log_records]

    def points(self, name):
        return [
            point
            for request in list(self.requests["metrics"])
            for each in request.resource_metrics
            for scope in each.scope_metrics
            for metric in scope.metrics
            if metric.name == name
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        ]


class _Servicer:
    def __init__(self, requests, response):
        self._requests, self._response = requests, response

    def Export(self, request, context):
        self._requests.append(request)
        return self._response()


@contextlib.contextmanager
def _serve_grpc(receiver):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool)
        for signal, (_, response, add) in _SERVICES.items():
            add(_Servicer(receiver.requests[signal], response), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(None).wait()


@contextlib.contextmanager
def _serve_http(receiver):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            signal = self.path.removeprefix("/v1/")
            body = self.rfile.read(int(self.headers["Content-Length"]))
            receiver.requests[signal].append(_SERVICES[signal][0].FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


def variables(port, protocol):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def receiving(protocol):
    """Yield a `Receiver`, whose `env` has a script export to it."""
    receiver = Receiver()
    with (_serve_grpc if protocol == "grpc" else _serve_http)(receiver) as port:
        receiver.env = variables(port, protocol) | {"OTEL_MESH_FLUSH_TIMEOUT": "30000"}
        yield receiver
