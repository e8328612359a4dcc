"""The corpus for each `data.task`, and the form of its batches."""
