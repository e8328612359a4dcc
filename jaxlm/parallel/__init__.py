"""Devices and hosts: which ones a run uses, how arrays are sharded over them, and how they communicate."""
