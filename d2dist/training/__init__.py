"""The train step: the trainer, its micro-batches, DDP, gradient clipping and the moving average."""
