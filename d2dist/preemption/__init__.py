"""Stopping on a signal or near the time limit, and requeueing the job."""
