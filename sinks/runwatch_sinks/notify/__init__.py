"""Delivering alerts: the outbox, its dispatcher and the channels."""
