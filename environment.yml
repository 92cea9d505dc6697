# The environment that `make setup` builds in .venv/. conda and micromamba read this file too.
name: d2dist
channels:
  - conda-forge
dependencies:
  - python 3.12.*
  - detectron2 ==0.6 cpu*
  - pytorch 2.10.*
  - omegaconf 2.3.*
  - setuptools <82  # detectron2.model_zoo imports pkg_resources, which 82 removed
  - pip
