"""Rendezvous, groups, collectives and the watchdog. torch, but no detectron2."""
