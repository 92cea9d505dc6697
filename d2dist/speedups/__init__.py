"""Faster ways to compute the same pass: one file for each, behind `protocol.Speedup`."""
