"""Runs a pipeline ahead of its consumer."""
