"""What happens between two steps. `boundary.py` runs it all, in one sequence."""
