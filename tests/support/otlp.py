"""A receiver of traces on loopback: OpenTelemetry's own gRPC service, and its messages over HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def attributes(owner):
    def plain(value):
        kind = value.WhichOneof("value")
        return list(map(plain, value.array_value.values)) if kind == "array_value" else getattr(value, kind)

    return {attribute.key: plain(attribute.value) for attribute in owner.attributes}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.resource, self.variables = [], {}, {}

    def Export(self, request, _):
        for batch in request.resource_spans:
            self.resource = attributes(batch.resource)
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def _over_grpc(receiver):
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(None).wait()


@contextmanager
def _over_http(receiver):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def receiving(protocol="http/protobuf"):
    """The receiver's `variables` send a server's traces to it."""
    receiver = Receiver()
    with (_over_grpc if protocol == "grpc" else _over_http)(receiver) as port:
        path = "" if protocol == "grpc" else "/v1/traces"
        receiver.variables = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{port}{path}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_SDK_DISABLED": "false",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "no_proxy": "127.0.0.1",
        }
        yield receiver
