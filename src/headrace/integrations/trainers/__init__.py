"""What each trainer needs to take a loader, and to resume it exactly.

A module with a library's name serves that library. `hooks.py` installs those that patch theirs,
`wrapping.py` has what they share, and `filler.py` and `gathering.py` keep filler out of metrics.

A `Loader` knows no framework, so each trainer gets a `Wrapper` with the iterator that it needs.
Lightning finds our callback through an entry point, and `Trainer` has the mixin. Accelerate, Fabric
and Keras have no hook for a foreign loader, so their methods are wrapped once both they and
Headrace are imported. That affects only Headrace's loaders.
"""
