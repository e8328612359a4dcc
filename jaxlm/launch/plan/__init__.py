"""Fits a config to its data and to this machine. `stages.py` is the way in."""
