"""The training step, the loop around it, and the view of a run that a callback gets.

Read `step.py` first, and then `trainer.py`.
"""
