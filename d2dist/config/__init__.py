"""Loads a LazyConfig, reads its keys into typed settings, overrides it, and compares two."""
