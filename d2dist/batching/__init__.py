"""Computes each step's global batch and its cost, from image sizes and a seed. NumPy only."""
