"""Modules that only one model family uses. The families themselves are described in `config/families.py`."""
