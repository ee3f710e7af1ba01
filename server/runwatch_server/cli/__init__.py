"""The command line. `runwatch exec` needs no extra, so this file imports nothing."""
