"""From a command to a ready trainer. `train.py` shows the whole way."""
