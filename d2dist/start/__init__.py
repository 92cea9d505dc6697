"""Decides how a run starts, and carries that out in its folder."""
