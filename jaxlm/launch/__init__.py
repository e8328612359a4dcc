"""From a command to a training run. `train.py` shows the steps in order."""
