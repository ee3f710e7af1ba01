"""The commands. Each imports what is slow to import only when it runs."""
