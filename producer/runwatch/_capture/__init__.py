"""Turning the host's values and exceptions into data that may leave the process."""
