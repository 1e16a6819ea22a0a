"""What users call: `Dataset`, the sources, and the `Loader` that `prefetch` gives.

A dataset only builds nodes. `plain.py` reads one in the caller, and `loading/` reads one ahead of
the caller, through an executor.
"""
