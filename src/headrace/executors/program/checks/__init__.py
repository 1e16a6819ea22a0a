"""Refuses programs that would silently give other results in workers than in a plain loop."""
