"""Spans to runs: verdicts, real calls and totals. Start reading at `assembler`."""
