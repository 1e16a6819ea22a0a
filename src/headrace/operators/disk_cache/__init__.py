"""`cache(path)`: a finite dataset, computed once and kept in a file that all workers map."""

extensions: list[str] = []
"""Modules that `values.register` more kinds of values, and are imported when one is first met.
A file never names one. The package's root does, as they lie above this layer."""
