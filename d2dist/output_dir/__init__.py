"""The output folder: its lock, its record of checkpoints and attempts, and earlier runs' files."""
