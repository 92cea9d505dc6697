"""Puts d2dist's parts into a script of the user's, for `d2dist run` and `DefaultTrainer`."""
