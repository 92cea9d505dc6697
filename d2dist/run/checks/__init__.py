"""The checks that `train`, `eval` and `doctor` run. `declared.py` lists them."""
