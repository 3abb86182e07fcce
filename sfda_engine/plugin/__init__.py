"""Manifests, their discovery, and the composition of plugins into one run."""
