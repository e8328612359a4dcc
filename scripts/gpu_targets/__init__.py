"""Compiles the training step for NVIDIA cards that are not there. Nothing runs, but cuDNN accepts or refuses it."""
