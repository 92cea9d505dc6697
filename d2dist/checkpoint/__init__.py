"""The checkpoint file: its format, each rank's state in it, and saving and loading it."""
