"""The losses that training, validation and `evaluate` share, as functions of a model and a batch."""
