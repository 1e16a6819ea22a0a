"""Cuts a pipeline into the segments that the scheduler runs."""
