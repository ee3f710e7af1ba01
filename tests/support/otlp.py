"""Small builders of OTLP requests."""

import base64
import json
import re

from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from runwatch_processors.ingest import otlp
from runwatch_processors.ingest.intake import Intake
from tests.support.builders import span_id, us

PROTOBUF, JSON = "application/x-protobuf", "application/json"
_FIELDS = {str: "string_value", int: "int_value", float: "double_value", bool: "bool_value", bytes: "bytes_value"}


def attributes(values):
    return [KeyValue(key=key, value=AnyValue(**{_FIELDS[type(value)]: value})) for key, value in values.items()]


def span(trace, name, values=None, parent="root", **fields):
    described = {
        "trace_id": bytes.fromhex(trace.id),
        "span_id": bytes.fromhex(span_id(name)),
        "parent_span_id": b"" if name == "root" else bytes.fromhex(span_id(parent)),
        "start_time_unix_nano": us(0) * 1000,
        "end_time_unix_nano": us(1) * 1000,
    }
    return Span(name=name, attributes=attributes(values or {}), **described | fields)


def request(*spans, resource=None, scope=""):
    message = ExportTraceServiceRequest()
    resource_spans = message.resource_spans.add()
    resource_spans.resource.attributes.extend(attributes(resource or {"service.name": "desk"}))
    resource_spans.scope_spans.add(spans=spans).scope.name = scope
    return message


def as_json(message, spell=str.lower):
    def in_hex(found):
        return f'"{found[1]}": {json.dumps(spell(base64.b64decode(found[2]).hex()))}'

    text = MessageToJson(message, use_integers_for_enums=True)
    return re.sub(r'"(traceId|spanId|parentSpanId)": "(.*?)"', in_hex, text).encode()


def translated(*spans, **options):
    intake = Intake()
    otlp.read_traces(request(*spans, **options).SerializeToString(), intake, is_json=False)
    assert intake.rejected == []
    return intake.events
