"""Lines of files to events: structured logs, native events and OTLP JSON. No I/O."""
