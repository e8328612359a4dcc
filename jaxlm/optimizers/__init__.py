"""From gradients to updates: AdamW and Muon, the use of any optax transformation, and the learning rate."""
