"""Rank getters, process groups and collectives. No detectron2."""
