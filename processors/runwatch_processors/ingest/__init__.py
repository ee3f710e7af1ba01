"""Bytes to events: OTLP and its dialects, native events and log files. It knows no transport."""
