"""Each model family's config fields and tensors."""
