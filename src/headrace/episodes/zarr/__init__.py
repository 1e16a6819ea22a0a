"""Zarr stores of episodes, in a folder or a zip. Their layouts are in `episodes/arrays/`.

Headrace lists a store and fetches its files, so that they are versioned, retried and fetched ahead
as any others are. The zarr library, in version 2 or 3, interprets them.
"""
