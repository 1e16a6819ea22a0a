"""Checks of a whole pipeline, for mistakes that would change its data with no error."""
