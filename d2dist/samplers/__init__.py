"""Samplers whose batches hold similar lengths."""
