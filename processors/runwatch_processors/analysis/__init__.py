"""Pure functions over a stored run: its span tree, its diagnosis and how it differs from another run."""
