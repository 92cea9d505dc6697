"""Iterable datasets: splitting them, and refusing one whose items repeat."""
