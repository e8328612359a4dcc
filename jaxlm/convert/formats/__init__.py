"""The readers and writers of each format that can hold a model."""
