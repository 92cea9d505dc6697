"""Atomic checkpoints, and the exact resume from them."""
