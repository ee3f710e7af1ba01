"""Feeding records to the core, and storing what follows in the right order."""
