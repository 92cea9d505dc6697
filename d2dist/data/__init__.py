"""Samplers, the splitting of streams, and its guard. torch, but no detectron2."""
