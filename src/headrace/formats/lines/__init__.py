"""Formats of one record a line: plain text, JSON Lines and CSV."""
