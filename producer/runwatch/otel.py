"""Live steps, and a `lost` verdict in seconds, for anything that uses OpenTelemetry. Needs opentelemetry-sdk.

provider.add_span_processor(runwatch.otel.LiveSpanProcessor())
"""

from runwatch._tracing.live_spans import LiveSpanProcessor

__all__ = ["LiveSpanProcessor"]
