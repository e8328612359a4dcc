"""Run folders and their checkpoints; loading, importing and exporting any model."""
