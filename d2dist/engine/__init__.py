"""The only importer of detectron2: launch, loader, shapes, checkpoints and training."""
