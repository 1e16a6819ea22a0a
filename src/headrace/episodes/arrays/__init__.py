"""Episodes in a tree of named arrays, which is what an HDF5 file and a Zarr store both are.

A format gives a `Tree`, and reads rows of its arrays. This package does the rest: `layouts` finds
the episodes, `tables` tells columns from metadata, and `source` makes each `Episode`.
"""
