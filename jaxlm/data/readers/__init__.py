"""From a file or a Python object to its documents and records."""
