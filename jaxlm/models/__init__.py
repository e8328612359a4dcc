"""Flax NNX modules. They are built as shapes alone; `weights` fills them with arrays."""
