"""Finding out whether the host's own OpenTelemetry exporters send to runwatch."""

from typing import Any

from runwatch._delivery import client


def will_arrive(span: Any) -> bool:
    """Whether an exporter of the span's provider sends to the same runwatch as the SDK does."""
    ours = _address(client.settings().url)
    processors = getattr(getattr(span, "_span_processor", None), "_span_processors", ())
    endpoints = (getattr(getattr(processor, "span_exporter", None), "_endpoint", None) for processor in processors)
    return any(isinstance(endpoint, str) and _address(endpoint) == ours for endpoint in endpoints)


def _address(url: str) -> str:
    from urllib.parse import urlsplit  # slow to import

    return urlsplit(url).netloc.replace("localhost", "127.0.0.1")
