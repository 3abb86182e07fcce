"""Thin commands over the Python API. Nothing here imports torch until a command needs it."""
