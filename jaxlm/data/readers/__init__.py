"""Turns a file or a Python object into documents and records. `documents` chooses the reader for each format."""
