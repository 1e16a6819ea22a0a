"""`cache`: a finite dataset that is computed once, and kept in memory or in a file.

A file is used again only while the pipeline's fingerprint is the one that it was made from.
"""

extensions: list[str] = []
"""Modules that `disk_values.register` more kinds of values. They are imported at first need.
A file never names one. The package's root does, as they lie above this layer."""
