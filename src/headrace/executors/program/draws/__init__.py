"""Keeps workers from drawing the same numbers from their copies of a random generator."""
