"""The run folder: its files and checkpoints, which checkpoints are kept, and its remote copies."""
