"""Turns bytes into events: OTLP and its dialects, native events and log files. It is independent of the transport."""
