"""Using a model: scoring text and generating it."""
