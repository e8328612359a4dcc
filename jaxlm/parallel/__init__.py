"""Devices, the mesh over them, and where each array lives."""
