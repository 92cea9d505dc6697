"""Scores a model on its test sets, and computes its validation loss."""
