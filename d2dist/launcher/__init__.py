"""Starts the ranks, connects them, and ends them all when one fails."""
