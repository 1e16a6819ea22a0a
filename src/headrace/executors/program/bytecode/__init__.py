"""Reads the user's compiled code, without running it, for what it names, assigns and resets."""
