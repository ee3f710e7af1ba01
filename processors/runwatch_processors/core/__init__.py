"""The pure core. It does no I/O and reads no clock. Start reading at `assembly/assembler.py`."""
