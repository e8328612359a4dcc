"""From a request to one config. `resolve.py` is the way in."""
