"""Turns events into rows: dialects, assembly, pricing and the Faust app. This package is private to runwatch."""
