"""Judging rules against stored runs: live windows, and backtests."""
