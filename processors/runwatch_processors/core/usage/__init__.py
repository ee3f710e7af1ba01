"""Reads a model call's usage from any provider's usage object. The SDK's calls, OTLP and log import all use it."""
