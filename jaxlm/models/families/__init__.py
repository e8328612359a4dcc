"""The modules that only one family has. The families themselves are rows in `config/families.py`."""
