"""Translates OpenTelemetry spans and log records into runwatch events, whichever library's dialect they use.

A dialect only says which attributes hold which data. Deduplication is done in the core, by general rules.
"""
