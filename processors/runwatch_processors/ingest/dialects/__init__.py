"""OpenTelemetry spans and log records, in whichever library's dialect, as runwatch events.

A dialect only says where things are. What must not be counted twice is decided in the core, by general rules.
"""
