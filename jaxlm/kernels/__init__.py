"""Pure functions for the costly parts of a model. A plain reference stands beside each fast path."""
