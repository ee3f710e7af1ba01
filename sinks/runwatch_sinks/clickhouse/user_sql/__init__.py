"""Running users' own queries, and refusing those that reach beyond the views."""
