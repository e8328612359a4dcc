"""The run folder: its checkpoints, which of them are kept, and its copies elsewhere."""
