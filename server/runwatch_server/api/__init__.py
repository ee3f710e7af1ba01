"""The HTTP API for reading runs and alerts, and for SQL."""
