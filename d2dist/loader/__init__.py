"""The only importer of detectron2: launch, loader, shapes, checkpoints and training."""

from d2dist.compat import supply_jit_script

supply_jit_script()  # before any module here imports detectron2
