"""Checks that a stage makes of its input, where going on would give wrong data."""
