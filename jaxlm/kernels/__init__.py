"""Pure functions for the expensive parts of a model. Each fast implementation has a plain reference beside it."""
