"""Runs and spans, and how the current one follows the work into threads, tasks and processes."""
