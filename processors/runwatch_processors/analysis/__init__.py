"""What readers are told of a stored run: its tree, its diagnosis and how it differs from another. It is pure."""
