"""The optimizer, the jitted step, the loop around it, and everything that a run reports."""
