"""Putting the parts together as `up`, `gateway`, `process` and `serve`."""
