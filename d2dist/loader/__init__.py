"""The train loader, which knows each image's shape before it loads it."""

import d2dist.compat  # noqa: F401  # before detectron2, in a spawned loader worker too
