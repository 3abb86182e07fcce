"""A conformance check that any plugin's tests can call. Part of the public API."""

from sfda_engine.testing.conformance import check_plugin

__all__ = ["check_plugin"]
