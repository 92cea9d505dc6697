#!/usr/bin/env python
"""Train or evaluate any LazyConfig, under srun or on one machine.

    srun python tools/train_net.py --config-file their_config.py [key=value ...]

This is `d2dist train`, and takes every flag of detectron2's lazyconfig_train_net.py. The overrides
that it applies to the config are in d2dist/config/overrides.py, and each gets a line in the log.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no install

from d2dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
