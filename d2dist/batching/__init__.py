"""Sizes, a seed and a step in; a global batch and its cost out. NumPy only."""
