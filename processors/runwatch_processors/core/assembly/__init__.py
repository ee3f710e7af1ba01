"""Assembles spans into runs, with their verdicts, deduplicated calls and totals. Start reading at `assembler`."""
