"""Which launcher started this process, where its ranks are, and the SLURM job. No torch."""
